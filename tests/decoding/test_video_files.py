"""What real cameras and broadcasts put into their files."""

import colorsys
import itertools
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from filming import B_FRAMES, clips, numbered, numbers, played, remux, taken, write
from PIL import Image

import datamodules as d
import kit
from datamodules.decoding import mp4
from datamodules.decoding.blocks import Blocks, in_memory
from datamodules.decoding.decoder import Decoder
from datamodules.decoding.media import Box
from datamodules.decoding.video import Video
from datamodules.errors import MediaError

SCENE = cv2.resize(np.random.default_rng(0).integers(0, 255, (40, 120, 3), np.uint8), (960, 320))


def panning(number):
    return np.ascontiguousarray(SCENE[number : number + 64, 3 * number : 3 * number + 256])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirrored_video_is_shown_as_its_matrix_says(tmp_path, degrees, flip):
    def turn(stream):
        stream.set_display_rotation(degrees, **{flip: True})

    path = write(tmp_path / "a.mp4", 1, options={"crf": "5"}, prepare=turn, draw=panning)
    # ISO/IEC 14496-12 shows the stored point (p, q) at (a p + c q, b p + d q).
    a, b, _, c, e = np.frombuffer(path.read_bytes().partition(b"tkhd")[2], ">i4", 5, 40) >> 16
    q, p = np.mgrid[:64, :256]
    x, y = a * p + c * q, b * p + e * q
    expected = np.zeros((np.ptp(y) + 1, np.ptp(x) + 1, 3), np.uint8)
    expected[y - y.min(), x - x.min()] = played(path)[0]
    video, box = Video(str(path)), Box(3, 9, 40, 24)
    assert a * e < b * c and video.size == expected.shape[:2]
    assert np.array_equal(next(video.frames([0], box))[..., :3], box.cut(expected))


@pytest.mark.parametrize(
    ("name", "settings"), [("a.mp4", "keyint=5:bframes=0"), ("a.mkv", "keyint=12:bframes=0"), ("a.ts", "keyint=16")]
)
def test_seeks_in_an_intra_refresh_stream(tmp_path, name, settings):
    options = {"preset": "veryfast", "x264-params": f"{settings}:intra-refresh=1:scenecut=0"}
    path = write(tmp_path / name, 100, options=options, draw=panning)
    expected, again = played(path), Video(str(path))
    for index in range(99, 0, -5):
        assert np.array_equal(taken(Video(str(path)), [index])[0], expected[index]), index
        assert np.array_equal(taken(again, [index])[0], expected[index]), index
    joined = remux(path, tmp_path / "late.mkv", change=lambda packets: packets[20:])
    assert np.array_equal(taken(Video(str(joined))), played(joined))


@pytest.mark.parametrize(("name", "size", "codec"), [("a.ts", 188, "libx264"), ("a.m2ts", 192, "mpeg2video")])
def test_a_lost_transport_packet_never_passes_as_good(tmp_path, name, size, codec):
    path = write(tmp_path / name, 30, codec, {"g": "10", "bf": "2", "sc_threshold": "0"}, draw=panning)
    data, expected, spared = path.read_bytes(), played(path), 0
    headers = np.frombuffer(data, np.uint8).reshape(-1, size)[:, -188:].astype(int)
    ids = (headers[:, 1] & 31) << 8 | headers[:, 2]
    ours = np.flatnonzero(ids == np.bincount(ids).argmax())
    for at, kind in zip(ours[1:-1:4] * size, itertools.cycle(["lost", "lost", "cut", "marked"])):
        marked = bytearray(data)
        marked[at + size - 187] |= 128
        broken = {"lost": data[:at] + data[at + size :], "cut": data[: at + 50] + data[at + 90 :], "marked": marked}
        with pytest.raises(MediaError):
            Video(bytes(broken[kind]))
        for first in (0, 12, 24):
            try:
                found = taken(Video(bytes(broken[kind]), first / 25, (first + 4) / 25))
            except MediaError:
                continue
            assert np.array_equal(found, expected[first : first + 4]), (at, kind, first)
            spared += 1
    assert spared > len(ours) / 4
    path.write_bytes(data[: ours[-9] * size] + data[ours[-8] * size :])
    with pytest.raises(d.DataModulesError, match=f"{name}.*packets of its transport stream are lost"):
        clips(path, on_error="raise")


def test_frames_that_follow_a_damaged_one_are_refused(tmp_path):
    path = write(tmp_path / "a.mp4", 30, options={"x264-params": "keyint=15:bframes=0:scenecut=0"}, draw=panning)
    data, expected = bytearray(path.read_bytes()), played(path)
    middle = next(packet.pos + packet.size // 2 for packet in av.open(str(path)).demux() if packet.is_keyframe)
    data[middle : middle + 200] = bytes(200)
    with pytest.raises(MediaError, match="damaged"):
        taken(Video(bytes(data)), [9])
    assert np.array_equal(taken(Video(bytes(data)), [20])[0], expected[20])


def fields(count):
    """H.264 with a picture for each field, which no encoder here makes. Its blocks are stored as they are."""

    def number(value):
        return f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1)

    def packed(bits):
        return int(bits.ljust(-(-len(bits) // 8) * 8, "0"), 2).to_bytes(-(-len(bits) // 8), "big")

    def unit(kind, body):
        return b"\0\0\0\1" + bytes([kind if kind == 9 else 0x60 | kind]) + body

    timing = f"00001{0x1010101:032b}{0x1010101 * 50:032b}10000"
    sequence = f"{77:08b}{0:08b}{30:08b}1111{number(1)}0{number(3)}{number(1)}00101{timing}1"
    for frame, bottom in itertools.product(range(count), (0, 1)):
        header = f"1{number(7)}100001{bottom}" + ("00010" if bottom else f"{number(frame % 2)}000000") + "1"
        luma, body = numbered(frame)[:16, :, 0], b""
        for block in range(8):
            pixels = luma[:, block % 4 * 16 :][:, :16].tobytes() + b"\x80" * 128
            body += packed(header * (block == 0) + number(25)) + pixels
        sets = b"" if bottom else unit(7, packed(sequence)) + unit(8, packed("1100111000111000" + "1"))
        yield unit(9, b"\x10") + sets + unit(1 if bottom else 5, body + b"\x80")


def test_two_fields_are_one_frame(tmp_path):
    def timed(packets):
        for at, packet in enumerate(packets):
            packet.time_base, packet.pts, packet.dts, packet.duration = Fraction(1, 50), at, at, 1
            yield packet

    (raw := tmp_path / "a.h264").write_bytes(b"".join(fields(20)))
    for path in (raw, remux(raw, tmp_path / "a.MTS", change=timed), remux(raw, tmp_path / "a.mp4", change=timed)):
        video = Video(str(path))
        assert numbers(taken(video)) == numbers(played(path)) == list(range(20)), path
        assert numbers(taken(video, [7, 15])) == [7, 15] and video.times[5] == pytest.approx(0.2)


@pytest.mark.parametrize(("name", "codec"), [("b.mp4", "libx264"), ("b.mkv", "libx264"), ("b.mov", "libx265")])
def test_stamps_that_give_only_the_stored_order(tmp_path, name, codec):
    def restamped(packets):
        for at, packet in enumerate(packets):
            packet.pts = packet.dts = at * packet.duration
        return packets

    options = B_FRAMES | {"x265-params": "keyint=12:b-adapt=0:scenecut=0:log-level=0", "preset": "ultrafast"}
    path = remux(write(tmp_path / "a.mp4", 40, codec, options), tmp_path / name, change=restamped)
    assert [numbers(taken(Video(str(path)), [at]))[0] for at in range(40)] == list(range(40))
    assert numbers(taken(Video(str(path)))) == list(range(40))


def coloured(codes, pixels="yuv444p10le", full=False, **tags):
    """What becomes of a row of patches with these codes. The codec is lossless."""
    planes = np.round(codes).T[:, None].repeat(8, 1).repeat(8, 2)
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=planes.shape[2], height=8, pix_fmt=pixels)
        frame = av.VideoFrame(stream.width, 8, pixels)
        for plane, values in zip(frame.planes, planes.astype("u1" if pixels == "yuv444p" else "<u2")):
            np.frombuffer(plane, values.dtype).reshape(8, -1)[:, : stream.width] = values
        for name, value in (tags | {"color_range": 1 + full}).items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return taken(Video(container.name))[0][4, 4::8].astype(int)


def narrow(luma, first, second):
    return np.stack([64 + 876 * luma, 512 + 896 * first, 512 + 896 * second], 1)


def ycbcr(rgb, red=0.2627, blue=0.0593):
    luma = rgb @ [red, 1 - red - blue, blue]
    return narrow(luma, (rgb[:, 2] - luma) / (2 - 2 * blue), (rgb[:, 0] - luma) / (2 - 2 * red))


def test_colour_matrices():
    rgb = np.random.default_rng(0).integers(0, 256, (40, 3))
    ycgco = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]).T / 4
    r, g, b = rgb.T
    middle = b + (r - b >> 1)
    lifted = np.stack([middle + (g - middle >> 1), g - middle + 512, r - b + 512], 1)
    linear = np.where(rgb < 0.081 * 255, rgb / 255 / 4.5, ((rgb / 255 + 0.099) / 1.099) ** (1 / 0.45))
    luma = 1.099 * (linear @ [0.2627, 0.678, 0.0593]) ** 0.45 - 0.099
    blue, red = b / 255 - luma, r / 255 - luma
    constant = narrow(luma, blue / np.where(blue > 0, 1.5816, 1.9404), red / np.where(red > 0, 0.9936, 1.7184))
    found = {
        "YCgCo": coloured(rgb @ ycgco + [0, 128, 128], "yuv444p", full=True, colorspace=8),
        "narrow YCgCo": coloured((rgb / 255 * 876 + 64) @ ycgco + [0, 512, 512], colorspace=8),
        "YCgCo-Re": coloured(lifted, full=True, colorspace=16),
        "BT.709": coloured(ycbcr(rgb / 255, 0.2126, 0.0722), colorspace=1),
        "BT.2020": coloured(ycbcr(rgb / 255), colorspace=9),
        "by primaries": coloured(ycbcr(rgb / 255), colorspace=12, color_primaries=9),
        "constant luminance": coloured(constant, colorspace=10),
    }
    assert {name: error for name, pixels in found.items() if (error := np.abs(pixels - rgb).max()) > 3} == {}
    with pytest.raises(MediaError, match=r"colour matrix \(11 in H.273.*convert it"):
        coloured(constant, colorspace=11)


def pq(nits):
    power = (np.asarray(nits) / 1e4) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def test_hdr_is_tone_mapped():
    """An SDR picture is put into HDR as ITU-R BT.2408 says, and comes back as it was below the knee."""
    hues = [colorsys.hsv_to_rgb(hue / 12, 0.6, value) for hue in range(12) for value in (0.3, 0.68)]
    sdr = np.array([*hues, *([grey] * 3 for grey in np.linspace(0.05, 0.68, 8))])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * sdr**2.4 @ to_bt2020.T
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (-0.2 / 1.2)
    hlg = np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)
    long, medium, short = pq(nits @ np.array([[1688, 683, 99], [2146, 2951, 309], [262, 462, 3688]]) / 4096).T
    ct, cp = 6610 * long - 13613 * medium + 7003 * short, 17933 * long - 17390 * medium - 543 * short
    ictcp = narrow((long + medium) / 2, ct / 4096, cp / 4096)
    for codes, matrix, curve in [(ycbcr(pq(nits)), 9, 16), (ycbcr(hlg), 9, 18), (ictcp, 14, 16)]:
        found = coloured(codes, colorspace=matrix, color_trc=curve, color_primaries=9)
        assert np.abs(found - sdr * 255).max() <= 2, (matrix, curve)

    # BT.2408's table: the grey card, reference white and the peak. By BT.2390, that white comes to 159 of 203 nits.
    for curve, signals in [(16, [0, 0.38, 0.58, 0.752, 1]), (18, [0, 0.38, 0.75, 1, 1])]:
        greys = coloured(ycbcr(np.array([signals] * 3).T), colorspace=9, color_trc=curve, color_primaries=9)
        assert np.abs(greys.T - [0, 108, 230, 255, 255]).max() <= 1, curve


def widened(data):
    """With the 64-bit sizes and offsets of a file past 4 GiB. FFmpeg leaves room for those, and its index last."""
    out = b""
    while data:
        size, kind = int.from_bytes(data[:4], "big"), data[4:8]
        body, data = data[8:size], data[size:]
        if kind == b"stco":
            kind, body = b"co64", body[:8] + np.frombuffer(body[8:], ">u4").astype(">u8").tobytes()
        body = widened(body) if kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl") else body
        if kind == b"mdat":
            out += b"\0\0\0\1mdat" + (len(body) + 16).to_bytes(8, "big") + body
        elif kind != b"free":
            out += (len(body) + 8).to_bytes(4, "big") + kind + body
    return out


def changed(data, box, at, value):
    at += data.rindex(box) + 4
    return data[:at] + value.to_bytes(4, "big") + data[at + 4 :]


def test_tables_that_disagree_are_named(tmp_path):
    # Our own reader takes the first codec, and leaves the second to FFmpeg.
    first, second = write(tmp_path / "a.mp4", 30, options=B_FRAMES), write(tmp_path / "b.mov", 30, "mpeg2video")
    for data in (first.read_bytes(), second.read_bytes()):
        assert Video(data).count == 30
        for box, at, value, fault in [
            (b"stts", 8, 20, "30 frames have 20 durations"),
            (b"stts", 12, 1024, "last longer than its header"),
            (b"stts", 4, 9, "longer than its box"),
            (b"ctts", 8, 40, "display times"),
            (b"stss", 8, 26, "keyframes are out of order"),
            (b"stsc", 12, 9, "chunks hold 9 of 30"),
            (b"elst", 8, 600, "shorter than its track"),
            (b"elst", 12, 5000, "past its last frame"),
            (b"mvhd", 12, 2024, "timescale"),
        ]:
            with pytest.raises(MediaError, match=fault):
                Video(changed(data, box, at, value))
    with pytest.raises(MediaError, match="far from their places"):
        Video(changed(first.read_bytes(), b"ctts", 28, 50000))


def test_a_fragment_that_is_cut_short_or_damaged_is_named(tmp_path):
    whole = write(tmp_path / "a.mp4", 30, options=B_FRAMES)
    data = remux(whole, tmp_path / "b.mp4", {"movflags": "frag_keyframe+empty_moov"}).read_bytes()
    last, index = data.rindex(b"moof") - 4, data.rindex(b"mfra") - 4
    for size in [last + 2, last + 8, data.rindex(b"mdat") - 4, *range(last + 9, index, 37)]:
        with pytest.raises(MediaError, match="truncated"):
            Video(data[:size])
    for box in (b"moof", b"traf", b"tfhd", b"trun"):
        with pytest.raises(MediaError, match="damaged"):
            Video(data[:last] + data[last:].replace(box, b"xxxx", 1))
    assert [Video(each).count for each in (data, data[:index], data + b"\n", data[:index] + bytes(99))] == [30] * 4


def test_the_sample_table_agrees_with_ffmpeg(tmp_path):
    def trimmed(frames):
        def change(packets):
            for packet in packets:
                packet.pts, packet.dts = (int(stamp - frames * 512) for stamp in (packet.pts, packet.dts))
            return packets

        return change

    plain = write(tmp_path / "plain.mp4", options=B_FRAMES)
    paths = [plain, *(remux(plain, tmp_path / f"{n}.mov", change=trimmed(n)) for n in (5, 5.5, 14, -9))]
    for name, value in [("movflags", "negative_cts_offsets"), ("movflags", "faststart"), ("use_editlist", "0")]:
        paths.append(remux(plain, tmp_path / f"{value}.mp4", {name: value}))
    files = [path.read_bytes() for path in paths]
    files += [changed(changed(data, b"elst", 8, n), b"tkhd", 20, n) for data in files[:2] for n in (1000, 1001, 1490)]
    files.append(widened(files[0]))
    for data in files:
        assert mp4.read_table(Blocks(in_memory(data)))
        ours, theirs = Video(data), Decoder(in_memory(data))
        theirs.scan()
        assert np.array_equal(ours.times, Video(theirs).times) and np.array_equal(taken(ours), taken(Video(theirs)))


def test_a_damaged_sample_table_is_no_crash(tmp_path):
    data, rng = write(tmp_path / "a.mp4", 20, options=B_FRAMES).read_bytes(), np.random.default_rng(0)
    for _ in range(80):
        broken = bytearray(data)
        broken[rng.integers(data.index(b"moov"), len(data))] = rng.choice([0, 1, 127, 255])
        try:
            video = Video(bytes(broken))
            assert len(taken(video, sorted({0, video.count - 1}))) == min(video.count, 2)
        except MediaError:
            pass


def test_gifs_among_frames_are_no_videos():
    for number in range(12):
        Path("stills/a/video").mkdir(parents=True, exist_ok=True)
        Image.fromarray(numbered(number)).save(f"stills/a/video/{number}.gif")
        kit.save(f"previewed/a/video/{number}.png", numbered(number))
    write(Path("previewed/a/video.gif"), 3, "gif", pixels="rgb8")
    assert clips("stills", frame_stride=3) == [[1, 4, 7, 10]]
    assert clips("previewed", frame_stride=3) == [[1, 4, 7, 10]]


@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts", "avi"])
def test_a_video_with_an_unknown_extension_is_named(kind):
    write(Path("data/a/0.mp4"), 2)
    write(Path("data/a/1.cam"), 20, kind=kind)
    Path("data/a/0.notes").write_text("Good light" * 100)
    with pytest.raises(d.DataError, match=r"1 \.cam file \(a/1\.cam\)"):
        clips("data")


def test_dolby_vision_without_an_ordinary_base_is_a_bad_file():
    path = write(Path("data/a/0.mp4"), 12, "libx265", {"x265-params": "log-level=none:pools=1"})
    assert len(clips("data")) == 1
    path.write_bytes(path.read_bytes().replace(b"hev1", b"dvhe"))
    with pytest.raises(d.MediaError, match="Dolby Vision"):
        clips("data", on_error="raise")
