"""Other loaders, each with two workers or threads. Each function gives a callable that yields an epoch's inputs."""

import random

import timm.data
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

SIZE, BATCH, WORKERS = 224, 64, 2
SMALL_BATCH = 256
FRAMES, STRIDE, CLIP_BATCH = 16, 4, 4
POLICY, ERASE, MIXUP = "rand-m9-mstd0.5-inc1", 0.25, {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}
NORMALIZE = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD, inplace=True)


def timm_loader(folder, training, prefetcher=False, device="cpu", workers=WORKERS, batch=BATCH):
    """With `prefetcher`, workers send uint8 and the main process finishes the batch on `device`."""
    mixup = (
        (timm.data.FastCollateMixup if prefetcher else timm.data.Mixup)(num_classes=10, **MIXUP) if training else None
    )
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(folder)),
        SIZE,
        batch,
        is_training=training,
        auto_augment=POLICY,
        re_prob=ERASE,
        re_mode="pixel",
        interpolation="bicubic",
        num_workers=workers,
        collate_fn=mixup if prefetcher else None,
        use_prefetcher=prefetcher,
        pin_memory=device != "cpu",
        device=torch.device(device),
    )
    return lambda: (mixup(x, y)[0] if mixup and not prefetcher else x for x, y in loader)


def dino(folder):
    """The ten crops on Pillow images, with Pillow's blur, which is quicker than torchvision's."""

    def blurred(image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def view(size, scale, blur, solarize=0):
        crop = v1.RandomResizedCrop(size, scale, interpolation=v1.InterpolationMode.BICUBIC)
        colour = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v1.RandomGrayscale(0.2)
        last = v1.RandomApply([blurred], blur), v1.RandomSolarize(128, solarize), v1.ToTensor(), NORMALIZE
        return v1.Compose([crop, v1.RandomHorizontalFlip(), *colour, *last])

    views = [view(SIZE, (0.4, 1), 1), view(SIZE, (0.4, 1), 0.1, 0.2), *[view(96, (0.05, 0.4), 0.5)] * 8]
    dataset = ImageFolder(folder, lambda image: [each(image) for each in views])
    loader = torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=WORKERS, persistent_workers=True)
    return lambda: (inputs[-1] for inputs, _ in loader)


def _encoded(item):
    return {"image": Image.open(item[0]), "label": item[1]}  # litData keeps a JPEG's own bytes


def litdata(folder, path):
    """Its own chunks on the local disk. It decodes them to tensors, which torchvision resizes most quickly."""
    import litdata

    samples = ImageFolder(folder).samples
    litdata.optimize(_encoded, samples, output_dir=str(path), chunk_bytes="16MB", num_workers=1, start_method="fork")
    crop = v2.RandomResizedCrop(SIZE, interpolation=v2.InterpolationMode.BICUBIC)
    transform = v2.Compose([v2.ToImage(), v2.RGB(), crop, v2.RandomHorizontalFlip()])
    dataset = litdata.StreamingDataset(str(path), shuffle=True, transform=lambda item: transform(item["image"]))
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=WORKERS, persistent_workers=True)
    return lambda: iter(loader)


def dali(folder):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def graph():
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, name="files")
        crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(crops, size=[SIZE, SIZE], interp_type=types.INTERP_CUBIC, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    pipeline.build()
    steps = range(pipeline.epoch_size("files") // BATCH)
    return lambda: (torch.from_numpy(pipeline.run()[0].as_array()).permute(0, 3, 1, 2) for _ in steps)


def ffcv(folder, file, mode):
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    columns = {"image": fields.RGBImageField(write_mode=mode, jpeg_quality=90), "label": fields.IntField()}
    DatasetWriter(str(file), columns, page_size=2**25, num_workers=WORKERS).from_indexed_dataset(ImageFolder(folder))
    image = [decoders.RandomResizedCropRGBImageDecoder((SIZE, SIZE)), transforms.RandomHorizontalFlip()]
    pipelines = {
        "image": [*image, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    loader = Loader(str(file), BATCH, WORKERS, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: (x for x, _ in loader), int(loader.reader.alloc_table["size"].sum())


class Arrays(torch.utils.data.Dataset):
    """As torchvision's CIFAR10 reads its array."""

    def __init__(self, images, labels, transform):
        self.images, self.labels, self.transform = images, labels.tolist(), transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def small_transform(training):
    """The first version of torchvision's transforms, which is quicker than the second on images this small."""
    moves = [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip()] if training else []
    return v1.Compose([*moves, v1.ToTensor(), v1.Normalize(NORMALIZE.mean, NORMALIZE.std, inplace=True)])


def small(images, labels, training):
    dataset = Arrays(images, labels, small_transform(training))
    loader = torch.utils.data.DataLoader(dataset, SMALL_BATCH, training, num_workers=WORKERS, persistent_workers=True)
    return lambda: (x for x, _ in loader)


class Clips(torch.utils.data.Dataset):
    def __init__(self, folder, decode):
        self.paths, self.decode = sorted(map(str, folder.glob("*/*"))), decode
        self.augment = v2.Compose(
            [v2.RandomResizedCrop(SIZE, interpolation=v2.InterpolationMode.BICUBIC), v2.RandomHorizontalFlip()]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return NORMALIZE(self.decode(self.paths[index], self.augment)).transpose(0, 1)


def _frame_numbers(count):
    start = random.randint(0, max(count - 1 - (FRAMES - 1) * STRIDE, 0))
    return [min(start + STRIDE * at, count - 1) for at in range(FRAMES)]


def by_decord(path, augment):
    import decord

    reader = decord.VideoReader(path, num_threads=1)
    frames = torch.from_numpy(reader.get_batch(_frame_numbers(len(reader))).asnumpy())
    return augment(frames.permute(0, 3, 1, 2).contiguous().float().div_(255))  # contiguous floats resize quicker


def by_torchcodec(path, augment):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=1)
    return augment(decoder.get_frames_at(_frame_numbers(len(decoder))).data).contiguous().float().div_(255)


def clips(folder, decode):
    loader = torch.utils.data.DataLoader(
        Clips(folder, decode), CLIP_BATCH, True, num_workers=WORKERS, persistent_workers=True
    )
    return lambda: iter(loader)
