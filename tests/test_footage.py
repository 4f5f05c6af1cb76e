"""Video as a player shows it, parts of a video, and other rates and shapes than a model's."""

import io
import json
import math
import os
import re
import shutil
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from helpers import SHARED, batches, call, needs_shared, open_clips, pretrain_flags, refusal, saved
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import evaluate
import pretrain
import translate
from benchmarks import synthetic
from model import Config
from support.errors import UserError
from support.options import DataOptions, TranslationOptions
from support.reading import check, images, video
from support.reading.arguments import entries_in, entries_of_all, entry_for
from support.reading.clips import Clip, read_frames
from support.reading.notices import Notices

CORNER = np.zeros((32, 48, 3), np.uint8)
CORNER[:8, :16] = 255


def numbered(t):
    """A frame that shows its number as eight stripes, which survive any codec."""
    return (
        np.repeat(np.unpackbits(np.uint8([t])) * 255, 8)[None, :, None].repeat(32, 0).repeat(3, 2)
    )


def numbers(clip, rate=None):
    frames = read_frames(clip, clip.at_rate(rate))
    return [np.packbits(frame[16, 4::8, 1] > 127).item() for frame in frames]


def record(
    path, ticks, rate=25, codec="libx264", prepare=lambda stream: None, frame=numbered, **options
):
    """Frame t is shown from t / rate seconds on."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.cctx.height, stream.cctx.width = frame(0).shape[:2]
        stream.cctx.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        prepare(stream)
        for t in ticks:
            picture = av.VideoFrame.from_ndarray(frame(t % 256))
            picture.pts, picture.time_base = t, 1 / Fraction(rate)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def remux(source, path, change):
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux() if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return path


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_eight_orientations(tmp_path, turns, mirrored):
    def prepare(stream):
        stream.set_display_rotation(
            90 * turns, hflip=mirrored
        )  # counterclockwise, and then mirrored

    [clip] = open_clips(
        [record(tmp_path / "a.mp4", range(2), prepare=prepare, frame=lambda t: CORNER)]
    )
    shown = np.rot90(CORNER, turns)[:, :: -1 if mirrored else 1]
    assert np.array_equal(next(read_frames(clip)) > 127, shown > 127)


def test_a_turn_that_only_the_first_frame_states_holds_for_all(tmp_path):
    plain = record(tmp_path / "plain.mp4", range(100), frame=lambda t: CORNER, g="10")
    with av.open(plain) as old, av.open(tmp_path / "turned.mp4", "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        options = "h264_metadata=display_orientation=insert:rotate=90"
        inserter = av.BitStreamFilterContext(options, old.streams.video[0], stream)
        for packet in old.demux():
            for changed in inserter.filter(packet):
                changed.stream = stream
                new.mux(changed)

    for span in (None, (3, 3.2)):
        [clip] = open_clips([tmp_path / "turned.mp4"], span=span)
        assert {frame.shape for frame in read_frames(clip)} == {np.rot90(CORNER).shape}


def test_the_containers_crop_is_applied(tmp_path):
    path = record(tmp_path / "a.mp4", range(2), frame=lambda t: CORNER)
    [whole, _] = read_frames(*open_clips([path]))
    path.write_bytes(with_clap(path.read_bytes(), width=40, height=20, right=4, down=-2))
    [cropped, _] = read_frames(*open_clips([path]))
    top = (whole.shape[0] - 20) // 2 - 2
    left = (whole.shape[1] - 40) // 2 + 4
    assert np.array_equal(cropped, whole[top : top + 20, left : left + 40])


def with_clap(content, width, height, right, down):
    """An mp4 file with a "clean aperture" box, whose centre is so far from the frame's."""
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    content = bytearray(content)
    position = content.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):  # which all grow
        position = content.index(name, position)
        [size] = struct.unpack_from(">I", content, position - 4)
        struct.pack_into(">I", content, position - 4, size + len(box))
    end = position - 4 + size
    return content[:end] + box + content[end:]


@pytest.mark.parametrize(
    "names, cause",
    [
        (["00", "01", "0000", "0001"], "has both 00.png and 0000.png"),
        (["IMG_9998", "IMG_9999", "IMG_0001", "IMG_0002"], "is IMG_0001.png after"),
        (["23-59-58", "23-59-59", "00-00-00"], "is 00-00-00.png after"),
        (["x90_0", "x70_1", "x95_2", "x80_3"], "give two orders"),
        (["one", "two", "three"], "no numbers"),
        (["0_x90", "1_x70", "2_x95", "3_x80"], None),
        (["125958", "125959", "130000"], None),
        (["0", "40", "80"], None),
        (["t_0_0", "t_0_033", "t_0_067", "t_0_1"], "is t_0_1.png before t_0_033.png"),
        (["17000000008123", "1700000000852", "17000000008923"], "unclear"),
        (["frame", "frame (1)", "frame (2)"], "may be the first frame"),
        (["cam0_1700000000000", "cam0_1700000000040", "cam1_1700000000000"], "several clips"),
        (["20260101_101500_0", "20260101_101500_1", "20260101_163000_0"], "several clips"),
        (["20260101_105959_0", "20260101_105959_1", "20260101_110000_0"], None),
        (["08", "09", "10", "100"], None),
        (["7_920", "7_960", "8_000", "8_040"], None),
        (["0_0", "0_25", "0_5", "0_75", "1_0"], "is 0_5.png before 0_25.png"),
        (["0s920ms", "0s960ms", "1s0ms", "1s40ms"], None),
        (["1700000000960", "1700000001000", "1700000001040"], None),
        (["1700000000920", "1700000000960", "1700000001000", "1700003600000"], "a pause of 3599"),
        (["12558", "12559", "1260", "1261"], "is 1260.png after 12559.png"),
        (["1700000000_0", "1700000000_1", "1700000001_2"], None),
        (["0.8", "0.9", "1.0", "1.1"], None),
        (["12_59_59_920", "12_59_59_960", "13_00_00_000"], None),
        ([f"{n % 1000:03}" for n in range(940, 1060)], "is 000.png after 999.png"),
    ],
)
def test_frames_without_a_clear_order_are_refused(tmp_path, names, cause):
    for t, name in enumerate(names):
        Image.fromarray(numbered(t)).save(tmp_path / f"{name}.png")
    if cause is None:
        assert numbers(*open_clips([tmp_path])) == list(range(len(names)))
    else:
        with pytest.raises(UserError, match=cause):
            numbers(*open_clips([tmp_path]))


def test_a_picture_of_floats_is_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save(tmp_path / "1.tif")
    with pytest.raises(UserError, match="no known range"):
        numbers(*open_clips([tmp_path]))


def test_pixels_that_are_not_square(tmp_path):
    path = record(
        tmp_path / "a.mp4",
        range(2),
        prepare=lambda s: setattr(s.cctx, "sample_aspect_ratio", Fraction(3, 2)),
    )
    assert next(read_frames(*open_clips([path]))).shape == (32, 96, 3)


def test_a_cover_picture_is_not_the_video(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("libx264", rate=25, width=64, height=32) for _ in range(2)]
        for stream, frames in zip(streams, ([99], range(9)), strict=True):
            for t in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(t))))
            container.mux(stream.encode())
    assert numbers(*open_clips([tmp_path / "a.mkv"])) == list(range(9))


def test_a_gif_is_read_whole_or_not_at_all(tmp_path):
    first, *rest = (Image.fromarray(numbered(t)) for t in range(1, 9))
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=40)
    (tmp_path / "a.gif").write_bytes(gif.getvalue())
    assert numbers(*open_clips([tmp_path / "a.gif"]), 25) == list(range(1, 9))
    for end in range(len(gif.getvalue()) // 2, len(gif.getvalue()) - 2, 7):
        (tmp_path / "a.gif").write_bytes(gif.getvalue()[:end])
        with pytest.raises(UserError, match="truncated"):
            numbers(*open_clips([tmp_path / "a.gif"]))


def test_packets_that_are_no_frames(tmp_path):
    """A copy that starts at an open GOP has frames that FFmpeg drops without an error."""
    options = {
        "x265-params": "keyint=12:min-keyint=12:open-gop=1:bframes=4:b-adapt=0:scenecut=0"
        ":log-level=0"
    }
    whole = record(tmp_path / "whole.mkv", range(36), codec="libx265", **options)
    cut = remux(
        whole,
        tmp_path / "cut.mkv",
        lambda packets: packets[[p.is_keyframe for p in packets].index(True, 1) :],
    )
    with av.open(cut) as container:
        assert sum(packet.size > 0 for packet in container.demux()) > 24
    assert numbers(*open_clips([cut])) == list(range(12, 36))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    (folder / "frames").mkdir()
    for t in range(200):
        Image.fromarray(numbered(t)).save(folder / f"frames/{t}.png")
    codecs = {
        "a.mp4": "libx264",
        "a.mkv": "libx264",
        "a.webm": "libvpx-vp9",
        "a.avi": "mpeg4",
        "a.gif": "gif",
    }
    paths = [
        record(folder / name, range(200), codec=codec, g="20") for name, codec in codecs.items()
    ]
    open_gop = {"x265-params": "keyint=20:open-gop=1:log-level=0"}
    paths.append(
        record(
            folder / "c.mp4",
            range(200),
            **{"x264-params": "keyint=50:open-gop=1:scenecut=0:b-adapt=0"},
        )
    )
    paths += [
        record(folder / name, range(256, 456), g="20") for name in ("late.mkv", "late.mp4")
    ]  # from 10.24 s on
    return [
        *paths,
        record(folder / "b.mp4", range(200), codec="libx265", **open_gop),
        folder / "frames",
    ]


@given(st.integers(0, 199), st.integers(1, 200))
def test_a_range_is_the_same_slice_in_every_container(recordings, first, count):
    last = min(200, first + count)
    for clip in open_clips(recordings, span=(first / 25, last / 25), fps=25):
        assert numbers(clip) == list(range(first, last)), clip.name


@pytest.mark.parametrize("span", [(8, 9), (7, 8.2), (500, 501), (3, 2), (2, 2)])
def test_a_range_outside_the_video_is_refused(recordings, span):
    for path in recordings:
        with pytest.raises(UserError, match="is not within|is not after its start"):
            open_clips([path], span=span, fps=25)


@pytest.mark.parametrize("span", [(2, 3), (3, 4), (4, 6), (0, 8)])
def test_a_range_of_a_screen_recording_has_the_frame_that_is_held(tmp_path, span):
    [clip] = open_clips(
        [record(tmp_path / "a.mp4", [*range(51), *range(125, 200)], g="20")], span=span
    )
    assert numbers(clip, 25) == [
        50 if 50 < t < 125 else t for t in range(25 * span[0], 25 * span[1])
    ]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_damage_inside_a_video_is_found(tmp_path, codec):
    noise = np.random.default_rng(0).integers(256, size=(20, 64, 64, 3), dtype=np.uint8)
    content = bytearray(
        record(tmp_path / "a.mp4", range(20), codec=codec, frame=noise.__getitem__).read_bytes()
    )
    with av.open(tmp_path / "a.mp4") as container:
        packet = list(container.demux())[9]
    content[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(
        packet.size - packet.size // 2
    )
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        check.decode(*open_clips([tmp_path / "a.mp4"]))


@pytest.mark.parametrize(
    "numbering, has_gap",
    [
        (range(1, 31), False),
        (range(0, 150, 5), False),
        ([round(t * 1000 / 30) for t in range(30)], False),  # milliseconds
        ([t * 5 // 2 for t in range(30)], False),  # 10 a second, of 25
        ([*range(10), *(10 + t * 5 // 4 + 1 for t in range(20))], True),  # every fifth is dropped
        ([*range(10), *range(15, 35)], True),
        ([*range(28), 500, 501], True),
        ([*range(10), *range(11, 21), *range(22, 32)], True),  # one frame now and then
    ],
)
def test_a_folder_with_a_gap_in_its_numbers_is_read_whole_and_never_cut(
    tmp_path, numbering, has_gap
):
    for t, number in enumerate(numbering):
        Image.fromarray(numbered(t)).save(tmp_path / f"take2_{number}.png")
    assert numbers(*open_clips([tmp_path], fps=10)) == list(range(30))
    if has_gap:
        with pytest.raises(UserError, match=r"missing after .*take2_(9|27)\.png"):
            open_clips([tmp_path], span=(2, 2.5), fps=10)
    else:
        assert numbers(*open_clips([tmp_path], span=(2, 2.5), fps=10)) == list(range(20, 25))


@pytest.mark.parametrize("first, last", [(14, 28), (28, 51), (73, 87), (2, 40)])
def test_a_part_of_a_screen_recording_is_what_the_screen_showed(tmp_path, first, last):
    ticks = [0, 5, 11, 16, 20, 27, 33, 37, 43, 50, 55, 60, 64, 71, 77, 82, 86, 92, 97]
    path = record(tmp_path / "a.mp4", ticks)
    [clip] = open_clips([path], span=(first / 25, last / 25))
    on_screen = [max(tick for tick in ticks if tick <= t) for t in range(first, last)]
    assert numbers(clip, 25) == on_screen


@pytest.mark.parametrize(
    "name, is_one_clip",
    [
        ("take{}_{}.png", False),
        ("000{}_00{}.png", False),
        ("{}_frame{}.png", False),
        ("00_0{}_{}.png", True),
        ("2026010112000{}-0{}.png", True),
        ("signer01_take0{}_00{}.png", False),
        ("frame{0}{1}_0.png", True),
        ("signer01_0{}_00{}.png", False),
        ("take{}_{}_rgb.png", False),
        ("take{}.00{}.png", False),
        ("take{}_0{}0.png", False),
    ],
)
def test_the_frames_of_two_clips_are_not_joined(tmp_path, name, is_one_clip):
    for t in range(6):
        Image.fromarray(numbered(t)).save(tmp_path / name.format(t // 3, t % 3))
    if is_one_clip:
        assert numbers(*open_clips([tmp_path])) == list(range(6))
    else:
        with pytest.raises(UserError, match="several clips"):
            numbers(*open_clips([tmp_path]))


def test_takes_of_eight_frames_are_not_read_as_tenths_of_a_second(tmp_path):
    for folder, name in [("takes", "take{}_{}.png"), ("times", "{}.{}.png")]:
        (tmp_path / folder).mkdir()
        for t in range(16):
            Image.fromarray(numbered(t)).save(tmp_path / folder / name.format(t // 8, t % 8))
    with pytest.raises(UserError, match="several clips"):
        numbers(*open_clips([tmp_path / "takes"]))
    assert numbers(*open_clips([tmp_path / "times"])) == list(range(16))


def test_what_is_left_out_of_a_folder_of_clips_is_named(tmp_path, capsys):
    record(tmp_path / "a.mp4", range(3))
    (tmp_path / "b.mp4.part").touch()
    assert [entry.path.name for entry in entries_in(str(tmp_path), None, DataOptions())] == [
        "a.mp4"
    ]
    assert "b.mp4.part" in capsys.readouterr().err


def test_frames_of_an_unknown_format_are_named(tmp_path):
    Image.fromarray(numbered(0)).save(tmp_path / "1.ppm")
    with pytest.raises(UserError, match="1.ppm is named like a frame"):
        open_clips([tmp_path])


def test_thumbnails_are_no_frames(tmp_path):
    for t in range(3):
        record(tmp_path / f"lesson{t}.mp4", range(3))
        Image.fromarray(numbered(t)).save(tmp_path / f"lesson{t}.png")
    with pytest.raises(UserError, match="holds videos or folders such as lesson0.mp4"):
        open_clips([tmp_path])


@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.avi", "mjpeg"),
        ("a.gif", "gif"),
        ("a.ts", "mpeg4"),
        ("a.webm", "libvpx"),
        ("a.ogv", "libvpx"),
    ],
)
def test_a_video_with_a_wiped_part_is_refused(tmp_path, name, codec):
    def prepare(stream):
        if codec == "mjpeg":
            stream.cctx.pix_fmt = "yuvj420p"

    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    record(
        path := tmp_path / name, range(40), codec=codec, prepare=prepare, frame=noise.__getitem__
    )
    assert open_clips([path])[0].frames == 40
    content = path.read_bytes()
    third = len(content) // 3
    path.write_bytes(content[:third] + bytes(third) + content[2 * third :])
    with pytest.raises(UserError, match="damaged"):
        open_clips([path])


@pytest.mark.parametrize("name", ["a.mp4", "a.flv", "a.mkv"])
def test_two_joined_files_are_not_read_as_the_first(tmp_path, name):
    noise = np.random.default_rng(0).integers(256, size=(9, 64, 64, 3), dtype=np.uint8)
    record(path := tmp_path / name, range(9), frame=noise.__getitem__)
    assert open_clips([path])[0].frames == 9
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(UserError, match="joined from parts"):
        open_clips([path])


def test_an_ogv_without_its_last_page_is_truncated(tmp_path):
    record(path := tmp_path / "a.ogv", range(90), codec="libvpx")
    assert open_clips([path])[0].frames == 90
    path.write_bytes(path.read_bytes().rpartition(b"OggS")[0])
    with pytest.raises(UserError, match="is truncated or damaged"):
        open_clips([path])


def test_an_avi_may_leave_frames_out(tmp_path):
    record(tmp_path / "a.avi", [0, 1, 2, 20, 21, 40], codec="mpeg4")
    assert numbers(*open_clips([tmp_path / "a.avi"])) == [0, 1, 2, 20, 21, 40]


def test_an_avi_may_hold_its_last_frame(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=64, height=32)
        [packet] = stream.encode(av.VideoFrame.from_ndarray(numbered(7))) + stream.encode()
        packet.duration = 25
        container.mux(packet)
    with av.open(tmp_path / "a.avi") as container:
        assert container.streams.video[0].frames == 25
    assert numbers(*open_clips([tmp_path / "a.avi"])) == [7]


@pytest.mark.parametrize("bits", [8, 12, 14])
def test_fewer_bits_in_sixteen_are_not_read_as_black(tmp_path, bits):
    for t in range(3):
        Image.fromarray(np.full((8, 8), 2**bits - 1, np.uint16)).save(tmp_path / f"{t}.tiff")
    with pytest.raises(UserError, match="all nearly black"):
        list(read_frames(*open_clips([tmp_path])))

    Image.new("RGB", (8, 8), "white").save(tmp_path / "3.tiff")  # a clip may fade in
    assert len(list(read_frames(*open_clips([tmp_path])))) == 4


def test_the_patches_of_a_gif_are_no_frames(tmp_path):
    for t, size in enumerate([(64, 64), (60, 70), (20, 64)]):
        Image.new("RGB", size, "white").save(tmp_path / f"{t}.png")
    with pytest.raises(UserError, match="2.png has a very different size"):
        list(read_frames(*open_clips([tmp_path])))


def test_videos_among_many_pictures_are_not_passed_over_in_silence(tmp_path, capsys):
    for t in range(21):
        Image.fromarray(numbered(t)).save(tmp_path / f"IMG_{t}.jpg")
    record(tmp_path / "a.mov", range(3))
    [entry] = entries_in(str(tmp_path), None, DataOptions())
    assert entry.path == tmp_path and "a.mov is left out" in capsys.readouterr().err
    record(tmp_path / "b.mov", range(3))
    with pytest.raises(UserError, match="2 videos and 21 pictures"):
        entries_in(str(tmp_path), None, DataOptions())


def test_a_video_without_true_timestamps_is_read_whole_and_never_cut(tmp_path):
    with av.open(
        record(tmp_path / "a.wmv", range(60), g="20", bf="3")
    ) as container:  # It cannot say B-frames' times
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert numbers(*open_clips([tmp_path / "a.wmv"])) == list(range(60))
    with pytest.raises(UserError, match="encode it again"):
        numbers(*open_clips([tmp_path / "a.wmv"], span=(1.2, 2)))
    synthetic.write_video(tmp_path / "a.mp4", frames)
    assert numbers(*open_clips([tmp_path / "a.mp4"], span=(1.2, 2))) == list(range(30, 50))


def test_a_frame_without_a_time_follows_the_one_before(tmp_path):
    content = bytearray(record(tmp_path / "a.ts", range(20), bf="2").read_bytes())
    starts = [match.start() for match in re.finditer(b"\0\0\1\xe0", content)]  # of the frames
    for start in starts[5::7]:
        content[start + 7] = 0  # the flags that say which times its header has
    (tmp_path / "a.ts").write_bytes(content)
    [clip] = open_clips([tmp_path / "a.ts"])
    assert clip.times == pytest.approx(np.arange(20) / 25, abs=1e-3)


def test_a_range_reads_only_its_part_of_a_long_video(tmp_path, monkeypatch):
    path, calls, seconds = (
        record(tmp_path / "a.mp4", range(5000), g="50", preset="ultrafast"),
        [],
        video.Video.seconds,
    )
    monkeypatch.setattr(
        video.Video, "seconds", lambda *args: calls.append(1) or seconds(*args)
    )  # for each packet and frame
    assert numbers(*open_clips([path], span=(160, 161))) == [t % 256 for t in range(4000, 4025)]
    assert len(calls) < 500


@pytest.mark.parametrize(
    "name, rate, ticks, expected",
    [
        ("a.mp4", 50, range(24), range(0, 24, 2)),
        ("a.mkv", 60, range(30), [0, 2, 5, 7, 10, 12, 14, 17, 19, 22, 24, 26]),
        ("a.mp4", 10, range(4), [0, 0, 1, 1, 2, 2, 2, 3, 3, 3]),
        (
            "a.mp4",
            25,
            [0, 1, 2, 3, 7, 8, 9, 10],
            [0, 1, 2, 3, 3, 3, 3, 7, 8, 9, 10],
        ),  # a webcam dropped three
        ("a.mkv", 25, range(40), range(40)),
    ],
)
def test_another_rate_is_resampled_by_the_timestamps(tmp_path, name, rate, ticks, expected):
    found = numbers(*open_clips([record(tmp_path / name, ticks, rate)]), 25)
    assert found == pytest.approx(
        list(expected), abs=rate in (10, 60)
    )  # where a tick is midway, either frame will do


@given(st.sampled_from([23.976, 24, 25, 29.97, 30, 60]), st.integers(2, 500), st.integers(0, 99))
def test_jitter_at_the_models_own_rate_changes_nothing(rate, T, seed):
    times = (np.arange(T) + np.random.default_rng(seed).uniform(-0.2, 0.2, T)) / rate
    assert Clip("", None, fps=rate, times=times).at_rate(rate) == list(range(T))


def test_a_wide_fast_recording_reaches_the_model_as_a_training_clip_would(inputs, out, capsys):
    call(pretrain, *pretrain_flags(inputs, out), "--no-mapper", "--no-video", "--fps", 25)
    settings = saved(out, "pretrain").header.settings
    assert (settings["frame_rate"], settings["aspect"]) == (25, 36 / 40)
    [plain] = open_clips([inputs / "data/test0"])
    frames = np.array(list(read_frames(plain)))
    wide = np.pad(frames.repeat(2, axis=0), [(0, 0), (0, 0), (18, 18), (0, 0)])
    config = Config(image_size=32, frame_rate=settings["frame_rate"], aspect=settings["aspect"])
    fast = translate.open_clip(entry_for(wide, 50))
    capsys.readouterr()
    a, b, c = batches([plain, fast, fast], 1, config)
    assert torch.equal(a.frames, b.frames) and torch.equal(a.frames, c.frames)
    [line] = capsys.readouterr().err.splitlines()
    assert "from 22 frames to 11" in line and "cropped from 72x40 to 36x40" in line


def test_translating_a_folder_and_a_table_gives_lines_that_evaluate_scores(
    trained, tmp_path, capsys
):
    (tmp_path / "videos").mkdir()
    for name, T in {"a.mp4": 9, "b.webm": 20}.items():
        record(
            tmp_path / "videos" / name, range(T), codec="libx264" if "mp4" in name else "libvpx-vp9"
        )
    Image.fromarray(CORNER).save(tmp_path / "videos/a.jpg")  # a thumbnail
    flags = ["--out", trained, "--max-new-tokens", 8]
    tables = {
        "videos": "video,text\nb,snow\na,rain\n",
        "times.csv": "video,start,end,text\nvideos/b,0,0.4,snow\nvideos/b,0.4,0.8,rain\n",
    }
    (tmp_path / "times.csv").write_text("video,start,end\nvideos/b,0,0.4\nvideos/b,0.4,0.8\n")
    for source, table in tables.items():
        call(translate, tmp_path / source, *flags)
        (tmp_path / "hyp.txt").write_text(capsys.readouterr().out)
        (tmp_path / "ref.csv").write_text(table)
        call(evaluate, "--hyp", tmp_path / "hyp.txt", "--ref", tmp_path / "ref.csv", "--json")
        assert json.loads(capsys.readouterr().out)["sentences"] == 2
    assert (tmp_path / "hyp.txt").read_text().startswith("videos/b@0-0.4\t")


@pytest.mark.parametrize("workers", [0, 2])
def test_one_bad_file_loses_no_other_result(inputs, trained, tmp_path, capsys, workers):
    for name in ("test0", "test1", "test2"):
        shutil.copytree(inputs / "data" / name, tmp_path / name)
    (tmp_path / "test1/images0012.png").write_text("damaged")
    (tmp_path / "cut.mp4").write_bytes(record(tmp_path / "cut.mp4", range(9)).read_bytes()[:500])
    (tmp_path / "old.wmv").write_text("no video")
    assert "3 of 5 clips" in refusal(translate, tmp_path, "--out", trained, "--workers", workers)
    printed, translator = (
        capsys.readouterr(),
        translate.Translator.load(trained / "finetune/best.safetensors"),
    )
    good = [tmp_path / "test0", tmp_path / "test2"]
    assert printed.out == "".join(f"{path}\t{translator.translate(path)}\n" for path in good)
    assert "cut.mp4 is damaged" in printed.err and "images0012.png cannot be read" in printed.err


def test_python_takes_a_list_of_paths_and_an_array(inputs, network):
    translator, paths = (
        translate.Translator(*network(), 8),
        [inputs / f"data/train{n}" for n in range(8)],
    )
    alone = [translator.translate(path) for path in paths]
    assert translator.translate([*paths, "absent.mp4"]) == [*alone, None]
    arrays = [np.array(list(read_frames(clip))) for clip in open_clips(paths)]
    assert (
        [translator.translate(array) for array in arrays] == translator.translate(arrays) == alone
    )
    assert translator.translate(list(arrays[1])) == alone[1]
    # M shows more than a sentence does.
    translator.translate_batch = lambda batch: translator.model(**batch.inputs).M.tolist()
    from_files = translator.translate_each([entry_for(path) for path in paths])
    from_arrays = translator.translate_each([entry_for(array) for array in arrays])
    assert from_files == from_arrays and from_files[0][0] != from_files[1][0]
    with pytest.raises(UserError, match="must be uint8"):
        translator.translate(arrays[1] / 255)


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "mirrored.mp4",
        "flipped.mp4",
        "cover_first.mkv",
        "altref.webm",
        "trimmed_hevc.mkv",
        "plain.gif",
        "rate50.mp4",
        "dropped.mp4",
        "wide.mp4",
    ],
)
def test_the_same_recording_as_people_have_it(name):
    clips = open_clips([SHARED / "cases/video/plain.mp4", SHARED / "cases/video" / name])
    plain, other = (
        batch.frames.float() for batch in batches(clips, 1, Config(frame_rate=25, aspect=0.75))
    )
    assert len(other) == (44 if "trimmed" in name else 60)
    assert (plain[-len(other) :] - other).abs().mean((1, 2, 3)).median() < (
        15 if "gif" in name else 4
    )


@pytest.mark.parametrize(
    "codec, b_frames", [("mpeg4", "0"), ("mpeg4", "2"), ("mpeg2video", "0"), ("libx264", "0")]
)
def test_a_range_in_an_avi_starts_at_its_own_frame(tmp_path, codec, b_frames):
    path = record(tmp_path / "a.avi", range(90), codec=codec, g="20", bf=b_frames)
    assert numbers(*open_clips([path], span=(0, 0.4))) == list(range(10))
    assert numbers(*open_clips([path], span=(2.4, 3.6))) == list(range(60, 90))

    def first_held_for_a_second(packets):
        for n, packet in enumerate(packets):
            packet.pts = packet.dts = n + 25 if n else 0
        return packets

    held = remux(path, tmp_path / "b.avi", first_held_for_a_second)
    assert numbers(*open_clips([held], span=(3, 3.4))) == list(range(50, 60))


@pytest.mark.parametrize(
    "kept, last",
    [
        ([*range(12), *range(30, 40)], "11.png"),
        ([1, 2, 4, 5], "2.png"),
        (range(0, 90, 5), None),
        ([0, 33, 67, 100], None),
    ],
)
def test_a_leap_in_the_frames_numbers_is_named_once(tmp_path, capsys, kept, last):
    for t in kept:
        Image.fromarray(numbered(t)).save(tmp_path / f"cam2_{t}.png")
    [clip] = open_clips([tmp_path])
    assert numbers(clip) == list(kept)
    notices = Notices(Config())
    notices.tell(clip, None)
    notices.tell(clip, None)
    said = capsys.readouterr().err
    assert said.count(f"leap after cam2_{last}") == len(said.splitlines()) == bool(last)


@pytest.mark.parametrize(
    "seconds, is_stale",
    [
        ([60] * 9 + [0] * 3, True),
        ([0.1] * 9 + [0] * 3, True),
        (range(12, 0, -1), False),
        (range(12), False),
        ([2, 0] * 6, False),
        ([60] * 9 + [0, 60, 0], True),
        ([0] * 12, False),
    ],
)
@pytest.mark.parametrize("span", [None, (0.04, math.inf)])
def test_frames_that_are_left_from_a_longer_clip_are_named(
    tmp_path, capsys, seconds, is_stale, span
):
    for t, written in enumerate(seconds):
        Image.fromarray(numbered(t)).save(tmp_path / f"{t}.png")
        os.utime(tmp_path / f"{t}.png", (written, written))
    Notices(Config()).tell(*open_clips([tmp_path], span, fps=25), None)
    said = capsys.readouterr().err
    assert ("/9.png on, there are frames older" in said) == bool(said) == is_stale


@pytest.mark.parametrize(
    "first, age, is_stale", [(0, 60, True), (0, 1, False), (0, -60, False), (1, 60, False)]
)
def test_a_frame_0_that_is_left_from_another_clip_is_named(tmp_path, first, age, is_stale):
    for t in range(first, 9):
        Image.fromarray(numbered(t)).save(tmp_path / f"{t}.png")
        written = 100 - age if t == first else 100
        os.utime(tmp_path / f"{t}.png", (written, written))
    [clip] = open_clips([tmp_path])
    assert ("0.png is older than the rest" in (clip.doubt or "")) == is_stale


def test_a_leap_does_not_hide_frames_of_another_clip(tmp_path):
    for t in [1, 2, 3, 4, 8, 9]:
        Image.fromarray(numbered(t)).save(tmp_path / f"{t}.png")
    for t in [8, 9]:
        os.utime(tmp_path / f"{t}.png", (0, 0))
    [clip] = open_clips([tmp_path])
    assert "leap after 4.png" in clip.doubt and "8.png on, there are frames older" in clip.doubt


@pytest.mark.parametrize(
    "span, expected",
    [
        (None, [0, 1, 2, 3, 4] + [5] * 10),
        ((0.3, 1), [3, 4] + [5] * 5),
        ((0.3, math.inf), [3, 4] + [5] * 10),
        ((1, 1.5), [5] * 5),
    ],
)
def test_a_last_frame_is_held_for_as_long_as_a_player_does(tmp_path, span, expected):
    first, *rest = [Image.fromarray(numbered(t)) for t in range(6)]
    first.save(tmp_path / "a.gif", append_images=rest, duration=[100] * 5 + [1000])
    [clip] = open_clips([tmp_path / "a.gif"], span)
    assert numbers(clip, 10) == expected
    with pytest.raises(UserError, match="is not within"):
        open_clips([tmp_path / "a.gif"], (1, 1.8))


def test_a_last_slide_may_stay_only_a_little_longer_than_the_others(tmp_path):
    first, *rest = [Image.fromarray(numbered(t)) for t in range(3)]
    first.save(tmp_path / "a.gif", append_images=rest, duration=[1000, 1000, 1400])
    assert numbers(*open_clips([tmp_path / "a.gif"]), 5) == [0] * 5 + [1] * 5 + [2] * 7


def test_a_folder_is_not_cut_at_the_checkpoints_rate_in_silence(tmp_path, capsys):
    (tmp_path / "a").mkdir()
    Image.fromarray(numbered(0)).save(tmp_path / "a/0.png")
    (table := tmp_path / "a.csv").write_text("video,start,end\na,1,2\n")
    entries_of_all([str(table)], TranslationOptions(fps=25))
    assert capsys.readouterr().err == ""
    entries_of_all([str(table)], TranslationOptions(fps=25, inherited=frozenset({"fps"})))
    assert "is cut at 25 frames a second" in capsys.readouterr().err


def test_fps_is_said_not_to_change_a_video(tmp_path, capsys):
    video = str(record(tmp_path / "a.mp4", range(3)))
    entries_of_all([video], TranslationOptions(fps=50, inherited=frozenset({"fps"})))
    assert capsys.readouterr().err == ""
    entries_of_all([video], TranslationOptions(fps=50))
    assert "its own timestamps" in capsys.readouterr().err


def test_a_range_waits_for_a_picture_that_is_built_up_over_many_frames(tmp_path):
    options = {"x264-params": "intra-refresh=1:keyint=50:bframes=0:scenecut=0"}
    path = record(
        tmp_path / "a.mts", range(200), frame=lambda t: numbered(t).repeat(16, axis=1), **options
    )
    for first in range(30, 180, 7):
        [clip] = open_clips([path], span=(first / 25, (first + 12) / 25))
        assert np.round(25 * clip.times).tolist() == list(range(first, first + 12))
        assert len(list(read_frames(clip))) == 12


def record_without_key_frames(path, count, b_frames):
    """FFmpeg's moving test picture, with H.264's periodic intra refresh."""
    graph = av.filter.Graph()
    graph.link_nodes(graph.add("testsrc2", "192x192"), graph.add("buffersink")).configure()
    frames = [graph.vpull().to_ndarray(format="rgb24") for _ in range(count)]
    settings = f"intra-refresh=1:keyint=20:bframes={b_frames}:sliced-threads=0:threads=1"
    options = {"x264-params": settings}
    return record(path, range(count), frame=frames.__getitem__, **options)


def test_a_range_has_no_flaws_from_a_picture_that_is_built_up(tmp_path):
    path = record_without_key_frames(tmp_path / "a.mp4", 200, b_frames=3)
    whole = list(read_frames(*open_clips([path])))
    for first in range(62, 190, 10):
        [clip] = open_clips([path], span=(first / 25, (first + 10) / 25))
        assert np.array_equal(list(read_frames(clip)), whole[first : first + 10])


def test_frames_that_cannot_be_decoded_are_not_made_up(tmp_path):
    whole = record_without_key_frames(tmp_path / "whole.mkv", 90, b_frames=0)
    cut = remux(whole, tmp_path / "cut.mkv", lambda packets: packets[40:])
    with pytest.raises(UserError, match=r"only \d+ of the 50 frames"):
        list(read_frames(*open_clips([cut])))


def test_a_video_that_is_shown_at_a_slant_is_refused(tmp_path):
    path = record(tmp_path / "a.mp4", range(3), prepare=lambda s: s.set_display_rotation(30))
    with pytest.raises(UserError, match="only quarter turns"):
        numbers(*open_clips([path]))


def test_an_mp4_that_has_lost_its_later_fragments_is_refused(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(path, "w", options={"movflags": "frag_keyframe+empty_moov"}) as container:
        stream = container.add_stream("libx264", 25, {"g": "10"}, width=64, height=32)
        for t in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(t))))
        container.mux(stream.encode())
    assert numbers(*open_clips([path])) == list(range(30))

    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"moof") - 4].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="truncated or damaged"):
        open_clips([path])


def test_a_range_may_cross_an_editors_cut(tmp_path):
    path = record(tmp_path / "a.mov", range(250), g="50", bf="0", sc_threshold="0")
    content = bytearray(path.read_bytes())

    # Show the first 2.2 seconds, and then six from 3.4 on. Each box starts with its size.
    edits = struct.pack(">I", 2) + struct.pack(">6I", 2200, 0, 1 << 16, 6000, 43520, 1 << 16)
    start = content.rindex(b"elst") + 8
    content[start : start + 16] = edits
    for box in (b"elst", b"edts", b"trak", b"moov"):
        size_at = content.rindex(box) - 4
        struct.pack_into(">I", content, size_at, struct.unpack_from(">I", content, size_at)[0] + 12)
    path.write_bytes(content)

    shown = [*range(55), *range(85, 235)]
    assert numbers(*open_clips([path])) == shown
    for first in range(30, 80, 3):
        span = (first / 25, (first + 15) / 25)
        assert numbers(*open_clips([path], span=span)) == shown[first : first + 15]


def test_a_streams_left_margin_is_cropped(tmp_path):
    path = record(tmp_path / "a.mp4", range(2), **{"x264-params": "crop-rect=8,0,0,0"})
    frame, _ = read_frames(*open_clips([path]))
    assert frame.shape[1] == numbered(0).shape[1] - 8


@pytest.mark.parametrize("transfer, is_hdr", [(16, True), (18, True), (1, False), (13, False)])
def test_a_png_with_hdr_colours_is_refused(tmp_path, transfer, is_hdr):
    tags = PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes([9, transfer, 0, 1]))
    Image.fromarray(numbered(3)).save(tmp_path / "1.png", pnginfo=tags)
    if is_hdr:
        with pytest.raises(UserError, match="HDR colours"):
            numbers(*open_clips([tmp_path]))
    else:
        assert numbers(*open_clips([tmp_path])) == [3]


def jpeg_of(height, width, mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


@given(
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    mode=st.sampled_from(["RGB", "RGB", "L", "CMYK"]),
    subsampling=st.integers(0, 2),
    progressive=st.booleans(),
    padding=st.sampled_from([b"", b"\0\1" * 8]),
)
def test_a_jpeg_has_pillows_pixels(size, mode, subsampling, progressive, padding):
    """Stored descriptions are found by their frames' pixels."""
    content = jpeg_of(*size, mode, subsampling=subsampling, progressive=progressive)
    content = content[:-2] + padding + content[-2:]
    expected = np.array(Image.open(io.BytesIO(content)).convert("RGB"))
    assert np.array_equal(images.decode_any(content), expected)


def test_a_jpeg_that_has_lost_a_part_is_refused(tmp_path):
    content = jpeg_of(128, 128)
    (tmp_path / "1.jpg").write_bytes(content[: len(content) // 3] + content[-2:])
    with pytest.raises(UserError, match="truncated or damaged"):
        images.read_image(str(tmp_path / "1.jpg"))


def test_an_mp4_whose_last_frames_are_empty_is_refused(tmp_path):
    path = record(tmp_path / "a.mp4", range(14), bf="0")
    content = bytearray(path.read_bytes())
    sizes = content.rindex(b"stsz") + 16  # four bytes for each frame
    content[sizes + 4 * 7 : sizes + 4 * 14] = bytes(4 * 7)
    path.write_bytes(content)
    with pytest.raises(UserError, match="truncated or damaged"):
        open_clips([path])


@pytest.mark.parametrize("first, has_doubt", [(0, False), (1, False), (30, True)])
def test_a_folder_that_may_lack_its_first_frames_is_named_when_cut(tmp_path, first, has_doubt):
    for t in range(10):
        Image.fromarray(numbered(t)).save(tmp_path / f"{first + t}.png")
    [clip] = open_clips([tmp_path], span=(0.2, 0.5), fps=10)
    assert bool(clip.doubt) == has_doubt


@pytest.mark.parametrize("name", ["b.mov", "b.mkv", "b.ts"])
def test_a_copy_in_another_container_is_the_same_footage(tmp_path, name):
    remux(record(tmp_path / "a.mp4", range(20)), tmp_path / name, lambda packets: packets)
    record(tmp_path / "c.mp4", range(21))
    rows = f"video,text,split\na.mp4,rain,train\n{name},rain,test\n"
    (tmp_path / "all.csv").write_text(rows.replace(name, "c.mp4"))
    flags = ["--data", tmp_path / "all.csv", "--out", tmp_path / "out"]
    call(check, *flags)
    (tmp_path / "all.csv").write_text(rows)
    with pytest.raises(SystemExit):
        call(check, *flags)


def test_a_jpeg_with_a_videos_narrow_range_keeps_its_contrast():
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width = CORNER.shape[:2]
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 25)
    encoder.options = {"strict": "unofficial"}
    [packet] = encoder.encode(av.VideoFrame.from_ndarray(CORNER).reformat(format="yuv420p"))
    assert np.abs(images.decode_any(bytes(packet)).astype(int) - CORNER).mean() < 3


def test_translate_passes_over_no_flag(inputs, trained, tmp_path, capsys):
    record(tmp_path / "a.mp4", range(4))
    flags = [tmp_path, "--out", trained, "--max-new-tokens", 4]
    assert "is a folder of clips" in refusal(translate, *flags, "--split", "test")
    call(translate, *flags, "--fit", "crop")
    assert "--fit crop overrides" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_without_its_repeated_frames_keeps_its_rate(tmp_path, name):
    ticks = np.cumsum([0, *[1, 2, 3, 2] * 6]).tolist()
    [clip] = open_clips([record(tmp_path / name, ticks, rate=30)])
    assert clip.fps == pytest.approx(30, rel=0.02)
    assert sorted(set(numbers(clip, clip.fps))) == ticks


def test_a_short_last_frame_is_not_held(tmp_path):
    [clip] = open_clips([record(tmp_path / "a.mkv", [0, 50, 100, 150], bf="0")])
    assert numbers(clip, 25) == [0] * 50 + [50] * 50 + [100] * 50 + [150]
    assert numbers(clip, clip.fps) == [0, 50, 100, 150]


@pytest.mark.parametrize("b_frames", ["0", "3"])
def test_a_pause_in_an_avi_with_h264_is_at_its_own_frame(tmp_path, b_frames):
    path = record(tmp_path / "a.avi", [*range(25), *range(63, 120)], g="20", bf=b_frames)
    shown = [*range(25), *[24] * 38, *range(63, 120)]
    assert numbers(*open_clips([path]), 25) == shown
    assert numbers(*open_clips([path], span=(0.8, 2.8)), 25) == shown[20:70]
    assert numbers(*open_clips([path], span=(4, 4.8)), 25) == shown[100:]


def test_a_pause_in_an_mpg_is_refused(tmp_path):
    path = record(tmp_path / "a.mpg", [*range(25), *range(63, 200)], codec="mpeg2video")
    with pytest.raises(UserError, match="has a pause, and no true timestamps"):
        open_clips([path])


@pytest.mark.parametrize("has_pause", [False, True])
def test_a_copy_of_an_avi_is_read_only_without_a_pause(tmp_path, has_pause):
    def as_ffmpeg_copies(packets):
        for packet in packets:
            packet.pts = packet.dts
        return packets

    ticks = [*range(25), *range(63 if has_pause else 25, 90)]
    avi = record(tmp_path / "a.avi", ticks, bf="3", b_strategy="0")
    [clip] = open_clips([remux(avi, tmp_path / "a.mp4", as_ffmpeg_copies)])
    if has_pause:
        with pytest.raises(UserError, match="has a pause, and no true timestamps"):
            numbers(clip)
    else:
        assert numbers(clip) == ticks


def test_two_joined_mxf_files_are_not_read_at_double_speed(tmp_path):
    path = record(tmp_path / "a.mxf", range(30), codec="mpeg2video")
    assert numbers(*open_clips([path])) == list(range(30))
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(UserError, match="joined from parts"):
        open_clips([path])


@pytest.mark.parametrize("span", [None, (0.2, 0.8)])
def test_an_edit_at_another_speed_is_refused(tmp_path, span):
    path = record(tmp_path / "a.mov", range(50))
    content = bytearray(path.read_bytes())
    struct.pack_into(">I", content, content.rindex(b"elst") + 20, 1 << 15)  # half the speed
    path.write_bytes(content)
    with pytest.raises(UserError, match="to play at another speed"):
        open_clips([path], span)


def test_a_gif_whose_steps_are_rounded_has_their_mean_rate(tmp_path):
    [clip] = open_clips([record(tmp_path / "a.gif", range(61), rate=60, codec="gif")])
    assert clip.fps == pytest.approx(60, rel=0.02)


@pytest.mark.parametrize("span", [None, (0.4, 1.6)])
@pytest.mark.parametrize("order", [[0, 1, 3, 4], [0, 1, 3, 2, 4]])
def test_an_mp4_with_a_fragment_missing_or_misplaced_is_refused(tmp_path, order, span):
    path = tmp_path / "a.mp4"
    flags = "frag_keyframe+empty_moov+default_base_moof+skip_trailer"
    with av.open(path, "w", options={"movflags": flags}) as container:
        options = {"g": "10", "sc_threshold": "0"}
        stream = container.add_stream("libx264", 25, options, width=64, height=32)
        for t in range(50):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(t))))
        container.mux(stream.encode())
    assert numbers(*open_clips([path])) == list(range(50))

    start, *fragments = re.split(b"(?s)(?=....moof)", path.read_bytes())
    path.write_bytes(start + b"".join(fragments[i] for i in order))
    with pytest.raises(UserError, match="truncated or damaged"):
        open_clips([path], span)


def test_one_folder_in_doubt_does_not_hide_the_next(tmp_path, capsys):
    notices = Notices(Config())
    for name in "ab":
        (tmp_path / name).mkdir()
        for t in (1, 2, 3, 9):
            Image.fromarray(numbered(t)).save(tmp_path / name / f"{t}.png")
        notices.tell(*open_clips([tmp_path / name]), None)
    assert capsys.readouterr().err.count("leap after 3.png") == 2


def test_an_avi_with_h264_may_start_late(tmp_path):
    def a_second_later(packets):  # FFmpeg stores the first packet at 0 all the same
        for n, packet in enumerate(packets):
            packet.pts = packet.dts = n + 25 if n else 0
        return packets

    path = record(tmp_path / "a.avi", range(90), g="20", bf="3")
    late = remux(path, tmp_path / "b.avi", a_second_later)
    assert numbers(*open_clips([late], span=(3, 3.4))) == list(range(50, 60))


@pytest.mark.parametrize("steps", [[40, 40, 4, 40, 76], [4, 4, 4, 148]])
def test_frames_that_arrive_in_bursts_give_no_high_rate(tmp_path, steps):
    ticks = np.cumsum([0, *steps * 10]).tolist()
    [clip] = open_clips([record(tmp_path / "a.mkv", ticks, rate=1000)])
    assert 20 < clip.fps < 35


@pytest.mark.parametrize("name, codec", [("a.mxf", "mpeg2video"), ("a.flv", "flv")])
def test_a_range_to_the_end_of_a_truncated_video_is_refused(tmp_path, name, codec):
    path = record(tmp_path / name, range(100), codec=codec)
    assert numbers(*open_clips([path], (1, math.inf))) == list(range(25, 100))
    with av.open(path) as container:
        cut = [packet.pos for packet in container.demux()][60]
    path.write_bytes(path.read_bytes()[:cut])
    for end in (3.9, math.inf):
        with pytest.raises(UserError, match="truncated or damaged"):
            open_clips([path], (1, end))
