"""Public datasets as they are downloaded, in miniature. The library has a template for none of them.

Each function writes a layout and returns its right reading: for each split, each file's class or its mask's one value.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import datamodules as d
import kit
from datamodules.synthetic import write_video
from miniature import C, R, V, write

S = d.SegmentationDataModule
LAYOUTS = {}
pytestmark = pytest.mark.filterwarnings("ignore::datamodules.DataWarning")


def layout(task, **settings):
    """`settings` are for a layout that leaves a choice. Without them it must be read rightly or refused."""

    def register(function):
        LAYOUTS[function.__name__] = task, function, settings
        return function

    return register


def files(labels):
    """Files that are never decoded, and differ in their bytes."""
    for path in labels:
        write(path, [path])
    return labels


def unlabelled(*paths):
    return files(dict.fromkeys(paths))


def scene(image, mask=None, value=0):
    kit.save(image, np.random.default_rng(list(image.encode())).integers(0, 256, (8, 8, 3), np.uint8))
    if mask:
        kit.save(mask, np.full((8, 8), value, np.uint8))
    return image


def stem(path):
    return Path(path).stem


# Classification


@layout(C, data={split: f"labels/{split}1.txt" for split in ("train", "val", "test")}, root="images")
def describable_textures():
    """Ten partitions, of which the first is the usual one."""
    parts = [files({f"images/{name}/{name}_000{n}.jpg": name for name in ("banded", "dotted")}) for n in range(3)]
    for number in range(3):
        for at, split in enumerate(("train", "val", "test")):
            write(f"labels/{split}{number + 1}.txt", [path[7:] for path in parts[(at + number) % 3]])
    write("labels/labels_joint_anno.txt", [f"{path[7:]} {name} " for part in parts for path, name in part.items()])
    write("imdb/imdb.mat", [])
    return dict(zip(("train", "val", "test"), parts))


@layout(C, data={split: f"data/images_variant_{split}.txt" for split in ("train", "val", "test")})
def fgvc_aircraft():
    """Three levels of classes, and `trainval` beside `train` and `val`."""
    planes = {"707-320": "Boeing 707", "A300B4": "A300", "Cessna 172": "Cessna 172", "F/A-18": "F/A-18"}
    splits = {
        split: files({f"data/images/10{at}579{n}.jpg": name for n, name in enumerate(planes)})
        for at, split in enumerate(("train", "val", "test"))
    }
    for split, rows in (splits | {"trainval": splits["train"] | splits["val"]}).items():
        write(f"data/images_variant_{split}.txt", [f"{stem(path)} {name}" for path, name in rows.items()])
        write(f"data/images_family_{split}.txt", [f"{stem(path)} {planes[name]}" for path, name in rows.items()])
        write(f"data/images_{split}.txt", map(stem, rows))
    write("data/images_box.txt", [f"{stem(path)} 3 144 998 431" for rows in splits.values() for path in rows])
    write("data/variants.txt", planes)
    write("data/families.txt", planes.values())
    return splits


@layout(C)
def german_traffic_signs():
    """Class folders with a table in each, and a table of class numbers for the test images."""
    header, train = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId", {}
    for number in range(3):
        names = [f"0000{track}_0000{frame}.ppm" for track in range(2) for frame in range(2)]
        folder = f"GTSRB/Training/0000{number}"
        train |= files({f"{folder}/{name}": f"0000{number}" for name in names})
        write(f"{folder}/GT-0000{number}.csv", [header, *(f"{name};29;30;5;6;24;25;{number}" for name in names)])
    test = files({f"GTSRB/Final_Test/Images/0000{n}.ppm": f"0000{2 - n}" for n in range(3)})
    write("GT-final_test.csv", [header, *(f"0000{n}.ppm;53;54;6;5;48;49;{2 - n}" for n in range(3))])
    return {"train": train, "test": test}


@layout(C)
def imagenette():
    """The table beside the class folders has labels with noise, which nobody asked for."""
    names = ["n01440764", "n02102040"]
    splits = {s: files({f"{s}/{c}/{c}_{s[0]}{n}.JPEG": c for c in names for n in range(2)}) for s in ("train", "val")}
    rows = [f"{path},{c},{c},{names[0]},{s == 'val'}" for s, found in splits.items() for path, c in found.items()]
    write("noisy_imagenette.csv", ["path,noisy_labels_0,noisy_labels_5,noisy_labels_50,is_valid", *rows])
    return splits


@layout(C)
def isic_diagnoses():
    """Each split has a folder of images, and another with a one-hot table."""
    names, splits = ["MEL", "NV", "BCC"], {}
    for at, (split, word) in enumerate({"train": "Training", "val": "Validation"}.items()):
        top = f"ISIC2018_Task3_{word}"
        splits[split] = files({f"{top}_Input/ISIC_002{at}30{n}.jpg": names[n % 3] for n in range(4)})
        rows = [f"{stem(p)},{','.join(str(float(n == c)) for n in names)}" for p, c in splits[split].items()]
        write(f"{top}_GroundTruth/{top}_GroundTruth.csv", ["image,MEL,NV,BCC", *rows])
        write(f"{top}_Input/LICENSE.txt", ["CC-BY-NC"])
    return splits


@layout(C)
def distracted_drivers():
    train = files({f"imgs/train/c{n % 2}/img_{n}.jpg": f"c{n % 2}" for n in range(24)})
    write("driver_imgs_list.csv", ["subject,classname,img", *(f"p00{n // 4},c{n % 2},img_{n}.jpg" for n in range(24))])
    write("sample_submission.csv", ["img,c0,c1", "img_30.jpg,0.5,0.5", "img_31.jpg,0.5,0.5"])
    return {"train": train, "predict": unlabelled("imgs/test/img_30.jpg", "imgs/test/img_31.jpg")}


@layout(C, columns={"label": "dx"})
def ham10000():
    """Images in two folders, and several of each lesion."""
    train = files({f"HAM10000_images_part_{1 + n % 2}/ISIC_00{n:02}.jpg": ("bkl", "nv")[n // 12] for n in range(24)})
    rows = [f"HAM_000{n // 4},{stem(p)},{c},histo,80.0,male,scalp" for n, (p, c) in enumerate(train.items())]
    write("HAM10000_metadata.csv", ["lesion_id,image_id,dx,dx_type,age,sex,localization", *rows])
    return {"train": train}


@layout(C)
def mit_indoor_scenes():
    """The two lists leave some images out."""
    parts = [files({f"Images/{c}/{c}_000{n}.jpg": c for c in ("airport_inside", "bakery")}) for n in range(3)]
    for name, part in zip(("TrainImages.txt", "TestImages.txt"), parts):
        write(name, [path[7:] for path in part])
    return {"train": parts[0], "test": parts[1]}


@layout(C)
def cassava_leaves():
    names = ["Cassava Bacterial Blight (CBB)", "Cassava Green Mottle (CGM)", "Healthy"]
    train = files({f"train_images/100001515{n}.jpg": (str(n % 3), names[n % 3]) for n in range(6)})
    write("train.csv", ["image_id,label", *(f"{Path(path).name},{label}" for path, (label, _) in train.items())])
    write("label_num_to_disease_map.json", dict(enumerate(names)))
    write("sample_submission.csv", ["image_id,label", "2216849948.jpg,2"])
    write("train_tfrecords/ld_train00-1338.tfrec", [])
    return {"train": train, "predict": unlabelled("test_images/2216849948.jpg")}


@layout(C)
def planet_amazon():
    tags = ["haze|primary", "agriculture|clear|primary|water", "clear|primary", "cloudy", "clear|primary|water"]
    train = files({f"train-jpg/train_{n}.jpg": each for n, each in enumerate(tags)})
    write("train_v2.csv", ["image_name,tags", *(f"{stem(p)},{each.replace('|', ' ')}" for p, each in train.items())])
    write("sample_submission_v2.csv", ["image_name,tags", "test_0,primary clear", "test_1,primary clear"])
    return {"train": train, "predict": unlabelled("test-jpg/test_0.jpg", "test-jpg/test_1.jpg")}


@layout(C)
def domainnet_clipart():
    names, splits = ["aircraft_carrier", "airplane", "alarm_clock"], {}
    for at, split in enumerate(("train", "test")):
        splits[split] = files({f"clipart/{c}/clipart_00{n}_00001{at}.jpg": (str(n), c) for n, c in enumerate(names)})
        write(f"clipart_{split}.txt", [f"{path} {number}" for path, (number, _) in splits[split].items()])
    return splits


# Segmentation


@layout(S)
def loveda():
    """A level of regions between the splits and their images."""

    def split(top, at):
        folders = {f"{top}/{region}": at + n for n, region in enumerate(("Rural", "Urban"))}
        return {scene(f"{f}/images_png/{n}.png", f"{f}/masks_png/{n}.png", n): n for f, n in folders.items()}

    return {"train": split("Train", 1), "val": split("Val", 3), "predict": {scene("Test/Rural/images_png/9.png"): None}}


@layout(S)
def isic_lesion_outlines():
    def split(word, at):
        images, masks = f"ISIC2018_Task1-2_{word}_Input", f"ISIC2018_Task1_{word}_GroundTruth"
        names = {f"ISIC_00{at}000{n}": n for n in range(2)}
        return {scene(f"{images}/{s}.jpg", f"{masks}/{s}_segmentation.png", 255 * n): n for s, n in names.items()}

    return {"train": split("Training", 0), "val": split("Validation", 1)}


@layout(S)
def carvana():
    """Masks as GIF files, and again as run lengths."""
    names = {f"0cdf5b5d0ce1_0{n + 1}": n for n in range(2)}
    train = {scene(f"train/{name}.jpg", f"train_masks/{name}_mask.gif", 255 * n): n for name, n in names.items()}
    write("train_masks.csv", ["img,rle_mask", *(f"{name}.jpg,{'1 64' * n}" for name, n in names.items())])
    write("metadata.csv", ["id,year,make,model", "0cdf5b5d0ce1,2014,Acura,TL", "0004d4463b50,2015,Mazda,MAZDA6"])
    return {"train": train, "predict": {scene("test/0004d4463b50_01.jpg"): None}}


@layout(S, data={split: f"ImageSets/2017/{split}.txt" for split in ("train", "val")}, root=".", masks="Annotations")
def davis():
    """The lists name whole sequences, whose frames all have the same names."""
    splits = {}
    for at, (split, names) in enumerate({"train": ["bear", "boat"], "val": ["camel"]}.items()):
        frames = {f"480p/{name}/0000{n}": at + 1 for name in names for n in range(2)}
        splits[split] = {
            scene(f"JPEGImages/{f}.jpg", f"Annotations/{f}.png", value): value for f, value in frames.items()
        }
        write(f"ImageSets/2017/{split}.txt", names)
        write(f"ImageSets/2016/{split}.txt", names[:1])
    return splits


@layout(S, masks={"train": "training/1st_manual", "test": "test/1st_manual"})
def drive_vessels():
    """The folder called `mask` has the camera's field of view. The vessels are in `1st_manual`."""
    splits = {}
    for split, top, first in ("train", "training", 21), ("test", "test", 11):
        numbers = {first + n: n for n in range(2)}
        splits[split] = {
            scene(f"{top}/images/{at}_{top}.tif", f"{top}/1st_manual/{at}_manual1.gif", 255 * n): n
            for at, n in numbers.items()
        }
        for at, n in numbers.items():
            kit.save(f"{top}/mask/{at}_{top}_mask.gif", np.full((8, 8), 255 * (1 - n), np.uint8))
    return splits


@layout(S, data="images/10k", masks="labels/sem_seg/masks")
def bdd100k():
    """Each mask is there as class numbers, and in colour."""
    splits = {"predict": {scene("images/10k/test/ac517380-00000000.jpg"): None}}
    for at, split in enumerate(("train", "val")):
        names = {f"{split}/7d06fef{at}-f7be05a{n}": n + at for n in range(2)}
        splits[split] = {scene(f"images/10k/{s}.jpg", f"labels/sem_seg/masks/{s}.png", n): n for s, n in names.items()}
        for name in names:
            kit.save(f"labels/sem_seg/colormaps/{name}.png", np.full((8, 8, 3), (128, 64, 128), np.uint8))
    return splits


# Video


@layout(V)
def diving48():
    write_video("clip.mp4", [np.zeros((32, 32, 3), np.uint8)] * 8)
    os.mkdir("rgb")
    splits = {}
    for split, film in ("train", "-mmq0PT-u8k"), ("test", "2x00lRzlTVQ"):
        splits[split] = {shutil.copy("clip.mp4", f"rgb/{film}_0015{n}.mp4"): str(n) for n in range(2)}
        rows = [
            {"vid_name": stem(p), "label": int(c), "start_frame": 0, "end_frame": 7} for p, c in splits[split].items()
        ]
        write(f"Diving48_V2_{split}.json", rows)
    write("Diving48_vocab.json", [["Back", "15som", "05Twis", "FREE"], ["Back", "15som", "15Twis", "FREE"]])
    os.remove("clip.mp4")
    return splits


@layout(V)
def moments_in_time():
    """Lists with no header, where two counts of votes follow each label."""
    names, splits = ["blocking", "adult+female+singing", "dancing"], {}
    for split, top in ("train", "training"), ("val", "validation"):
        splits[split] = files(
            {f"{top}/{c}/yt-5of6ffo{at}-{top[0]}{n}_205.mp4": c for at, c in enumerate(names) for n in "ab"}
        )
        write(f"{top}Set.csv", [f"{path.partition('/')[2]},{name},3,0" for path, name in splits[split].items()])
    write("moments_categories.txt", [f"{name},{at}" for at, name in enumerate(names)])
    write("README.txt", ["The Moments in Time Dataset"])
    return splits


@layout(V)
def rwf2000():
    def split(top):
        return files(
            {f"RWF-2000/{top}/{c}/{top}0IKC{c[:3]}_{n}.avi": c for c in ("Fight", "NonFight") for n in range(2)}
        )

    return {"train": split("train"), "val": split("val")}


# Retrieval


@layout(
    R, data={"train": "train_test_split/train_list.txt", "test": "train_test_split/test_list_800.txt"}, root="image"
)
def vehicle_id():
    """Test lists of several sizes."""
    rows = list(files({f"image/00000{n:02}.jpg": str(100 + n // 2) for n in range(12)}).items())
    for name, part in ("train_list", rows[:4]), ("test_list_800", rows[4:8]), ("test_list_1600", rows[4:]):
        write(f"train_test_split/{name}.txt", [f"{stem(path)} {car}" for path, car in part])
    write("attribute/img2vid.txt", [f"{stem(path)} {car}" for path, car in rows])
    write("attribute/color_attr.txt", ["100 3", "101 0"])
    return {"train": dict(rows[:4]), "query": dict(rows[4:8]), "gallery": dict(rows[4:8])}


@layout(R, columns={"label": "label_group"})
def shopee_products():
    train = files({f"train_images/0000a68812bc7e9{n}.jpg": str(2937985045 + n // 2) for n in range(6)})
    rows = [
        f"train_12{n},{Path(p).name},94974f937d4c243{n},Paper Bag {n},{c}" for n, (p, c) in enumerate(train.items())
    ]
    write("train.csv", ["posting_id,image,image_phash,title,label_group", *rows])
    write("test.csv", ["posting_id,image,image_phash,title", "test_22,0006c8e5462ae521.jpg,ecc292392dc7687a,Toy"])
    write("sample_submission.csv", ["posting_id,matches", "test_22,test_22"])
    return {"train": train, "predict": unlabelled("test_images/0006c8e5462ae521.jpg")}


@layout(R, columns={"label": "landmark_id"})
def google_landmarks():
    """Files lie under the first three characters of their id, and the table also says where they came from."""
    ids = {f"{n}e{n}627eb6f721857": str(140690 + n // 2) for n in range(6)}
    train = files({f"train/{name[0]}/{name[1]}/{name[2]}/{name}.jpg": place for name, place in ids.items()})
    write(
        "train.csv",
        ["id,url,landmark_id", *(f"{name},https://example.invalid/{name[:3]}.JPG,{c}" for name, c in ids.items())],
    )
    return {"train": train}


def reading(dm):
    found = {}
    for split in dm.read_catalog().splits():
        found[split] = {path: label and "|".join(sorted(label.split("|"))) for path, label in kit.listed(dm, split)}
        if isinstance(dm, S) and split != "predict":
            paths = list(found[split])
            for batch in getattr(dm, f"{split}_dataloader")():
                found[split][paths[batch.indices.item()]] = batch.targets.min().item()
    return found


def module(name, **settings):
    return LAYOUTS[name][0](**{"data": ".", "num_workers": 0, "image_size": 8} | settings)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_rightly(name):
    task, build, settings = LAYOUTS[name]
    right, size = build(), {"batch_size": 1} if task is S else {}
    try:
        found = reading(module(name, **size))
    except d.DataModulesError:
        if not settings:
            raise
        found = reading(module(name, **size, **settings))
    if task is R:  # which searches one labelled set under several names
        found = {split: found.get(split) for split in right}
    for split, labels in right.items():  # a class may go by its number or by its name
        right[split] = {
            path: (c[found.get(split, {}).get(path) == c[1]] if isinstance(c, tuple) else c)
            for path, c in labels.items()
        }
    assert found == right


@pytest.mark.parametrize("name", ["distracted_drivers", "ham10000"])
def test_a_driver_or_a_lesion_stays_on_one_side(name):
    _, build, settings = LAYOUTS[name]
    group = {path: at // 4 for at, path in enumerate(build()["train"])}
    dm = module(name, val_split=0.3, **settings)
    train, val = ({group[path] for path, _ in kit.listed(dm, split)} for split in ("train", "val"))
    assert val and not train & val


@pytest.mark.parametrize("task", [C, S])
def test_a_table_of_metadata_without_a_target_adds_nothing(task):
    paths = [
        scene(f"images/{c}/{c}{n}.jpg", f"masks/{c}/{c}{n}.png" * (task is S)) for c in ("ant", "bee") for n in "12"
    ]
    write("metadata.csv", ["file_name,width,height", *(f"{path},8,8" for path in paths)])
    assert [os.path.relpath(path) for path in task(".").paths("train")] == paths
    assert task is S or task(".").classes == ["ant", "bee"]
