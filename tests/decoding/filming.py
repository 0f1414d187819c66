"""Videos in any encoding. Each frame shows its own number in binary."""

from fractions import Fraction

import av
import numpy as np

import datamodules as d
import kit

B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}


def numbered(number):
    bits = np.array([number >> bit & 1 for bit in range(8)], np.uint8) * 175 + 40
    return np.broadcast_to(bits.repeat(8)[None, :, None], (64, 64, 3)).copy()


def numbers(frames):
    """Of `[..., H, W, 3]` frames."""
    return ((np.asarray(frames)[..., 32, 4::8, 0] > 128) @ (1 << np.arange(8))).tolist()


def write(path, count=60, codec="libx264", options=None, stamps=None, pixels="yuv420p", prepare=None, **more):
    """`draw` gives each frame's pixels, and `kind` is the container."""
    draw = more.get("draw", numbered)
    height, width = draw(0).shape[:2]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", more.get("kind")) as container:
        stream = container.add_stream(codec, 25, options, width=width, height=height, pix_fmt=pixels)
        stream.thread_count, convert = 1, av.video.reformatter.VideoReformatter().reformat
        if stamps:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number in range(count):
            frame = convert(av.VideoFrame.from_ndarray(draw(number), "rgb24"), format=pixels, threads=1)
            if stamps:
                frame.pts, frame.time_base = stamps[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def clips(data, split="test", **options):
    augment = d.Augment(crop="center", crop_pct=1, hflip=0)
    settings = {"image_size": 64, "normalize": False, "num_workers": 0, "batch_size": 1, "num_frames": 4}
    dm = d.VideoDataModule({split: data}, augment=augment, **settings | options)
    return numbers(kit.inputs(getattr(dm, f"{split}_dataloader")()).permute(0, 2, 3, 4, 1))


def remux(source, path, options=None, change=lambda packets: packets):
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return path


def played(path):
    """Every frame, as FFmpeg gives them from the start."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def taken(video, indices=None):
    return [frame[..., :3] for frame in video.frames(range(video.count) if indices is None else indices, video.whole)]
