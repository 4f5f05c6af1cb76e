import multiprocessing
import shutil
import struct

import av
import numpy as np
import pytest
import torch
from helpers import batches, open_clips
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import data
from benchmarks import baseline, synthetic
from model import Config
from support.errors import UserError
from support.reading.clips import read_frames
from support.reading.shapes import Shape
from support.speed import cache

BASE = synthetic.picture(np.random.default_rng(0), 48, 64)
FRAMES = [np.roll(BASE, 3 * t, 1) for t in range(20)]
FORMATS = [
    ("a.mp4", "libx264", {}),
    ("streamed.mp4", "libx264", {"movflags": "faststart"}),
    ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ("-手语 1.MOV", "mpeg4", {}),
    ("a.webm", "libvpx-vp9", {}),
    ("a.avi", "mpeg4", {}),
]


def read(path):
    return np.array(list(read_frames(open_clips([path])[0])))


def distance(a, b):
    return np.abs(np.array(a, float) - np.array(b, float)).mean()


@pytest.mark.parametrize("name, codec, options", FORMATS)
def test_a_video_is_read_whole_or_not_at_all(tmp_path, name, codec, options):
    synthetic.write_video(path := tmp_path / name, FRAMES, codec, **options)
    assert [
        np.argmin([distance(frame, other) for other in FRAMES]) for frame in read(path)
    ] == list(range(20))
    whole = path.read_bytes()
    for share in (0, 0.02, 0.3, 0.6, 0.9):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(UserError, match="truncated|empty"):
            open_clips([path])


def test_a_phones_rotation_flag(tmp_path):
    synthetic.write_video(path := tmp_path / "phone.mp4", FRAMES)
    content = bytearray(path.read_bytes())
    at = content.index(b"tkhd") + 44  # the track's matrix: "turn 90 degrees clockwise to show"
    content[at : at + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(content)
    assert distance(read(path), np.rot90(FRAMES, -1, (1, 2))) < 4


def test_a_video_trimmed_without_recoding(tmp_path):
    synthetic.write_video(tmp_path / "whole.mp4", FRAMES)
    with av.open(tmp_path / "whole.mp4") as source, av.open(tmp_path / "cut.mp4", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.pts, packet.dts, packet.stream = (
                packet.pts - 5 * packet.duration,
                packet.dts - 5 * packet.duration,
                stream,
            )
            cut.mux(packet)
    assert distance(read(tmp_path / "cut.mp4"), FRAMES[5:]) < 4


def test_a_playlist_is_not_followed(tmp_path):
    synthetic.write_video(tmp_path / "a.mp4", FRAMES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(UserError, match="not an mp4"):
        open_clips([tmp_path / "list.mp4"])


def test_folders_as_people_keep_them(tmp_path):
    for name, mode in {
        "1.png": "RGB",
        "2.PNG": "RGBA",
        "3.png": "RGB",
        "10.png": "L",
        "._1.png": "L",
        "cover.png": "L",
    }.items():
        Image.fromarray(BASE).convert(mode).save(tmp_path / name)
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("stray")
    assert np.array_equal(
        read(tmp_path), [BASE, BASE, BASE, Image.fromarray(BASE).convert("L").convert("RGB")]
    )
    shutil.copy(tmp_path / "1.png", tmp_path / "1 copy.png")
    with pytest.raises(UserError, match="more than one series"):
        read(tmp_path)


def test_the_fast_png_path_and_16_bit_grey(tmp_path):
    Image.fromarray(BASE).save(tmp_path / "1.png", transparency=(1, 2, 3))
    Image.fromarray(BASE[..., 0].astype(np.uint16) * 257).save(tmp_path / "2.png")
    assert np.array_equal(read(tmp_path), [BASE, BASE[..., [0, 0, 0]]])


def test_a_photos_orientation_tag(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn 90 degrees clockwise to show
    Image.fromarray(BASE).save(tmp_path / "1.jpg", exif=exif)
    assert distance(read(tmp_path)[0], np.rot90(BASE, -1)) < 4


@pytest.mark.parametrize("kind", ["png", "jpg"])
@pytest.mark.parametrize("share", [0, 0.7])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_frame_is_named(tmp_path, kind, share, workers):
    synthetic.write_clip(tmp_path / "clip", 3, 48, 64, kind, 0)
    file = tmp_path / f"clip/images0002.{kind}"
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    children = set(multiprocessing.active_children())
    with pytest.raises(UserError, match=r"^\S+images0002.* cannot be read"):
        list(batches(open_clips([file.parent] * 2), 2, Config(image_size=32), workers))
    # Workers that are left would stall the program later.
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("shape", [(260, 210), (512, 512), (720, 1280)])
def test_evaluation_frames_equal_pillows(tmp_path, shape):
    synthetic.write_clip(tmp_path / "clip", 2, *shape, "png", 0)
    [clip] = open_clips([tmp_path / "clip"])
    ours = baseline.NORMALISE.transforms[1](next(batches([clip], 1, Config())).frames / 255)
    assert (
        ours - baseline.load_clip(clip, 224, None)
    ).abs().max() < 2.1 / 255 / 0.224  # two grey levels


@given(
    st.floats(-30, 30), st.tuples(*[st.integers(-10, 10)] * 2), st.tuples(*[st.integers(0, 32)] * 2)
)
def test_one_warp_equals_pillows_four_steps(angle, shift, corner):
    frame = synthetic.picture(np.random.default_rng(1), 260, 210)
    image = (
        Image.fromarray(frame)
        .rotate(angle, Image.Resampling.BILINEAR, translate=shift)
        .resize((256, 256))
    )
    expected = image.crop((*corner, corner[0] + 224, corner[1] + 224))
    theta = data.affine_matrix(Shape(260, 210), angle, np.array(shift), np.array(corner), 224)
    ours = data.warp(data.resize(frame, Config())[None], theta, 224)
    assert (
        np.percentile(np.abs(ours[0].permute(1, 2, 0).numpy() - np.array(expected, float)), 90) <= 1
    )  # edges aside


def test_augmentation_is_drawn_once_a_clip_and_depends_only_on_its_seed(tmp_path):
    for t in range(3):
        Image.fromarray(BASE).save(tmp_path / f"{t}.png")
    clips = open_clips([tmp_path] * 6)
    [a], b = (
        batches(clips, 6, Config(image_size=32), augment_seed=0),
        list(batches(clips, 2, Config(image_size=32), workers=2, augment_seed=0)),
    )
    assert torch.equal(a.frames, torch.cat([batch.frames for batch in b]))
    assert torch.equal(a.frames[0::3], a.frames[2::3]) and len(a.frames.unique(dim=0)) == 6


@given(st.integers(1, 5000))
def test_thinning_is_even(T):
    kept = data.thin_evenly(list(range(T)))
    assert len(set(kept)) == min(T, 500) and (kept[0], kept[-1]) == (0, T - 1)
    assert T == 1 or np.ptp(np.diff(kept)) <= 1


def test_training_thins_descriptions_with_their_frames_and_translation_does_not(
    tmp_path, monkeypatch
):
    class Numbered:
        def features(self, clip):
            return np.arange(clip.frames, dtype=np.float32)[:, None]

    monkeypatch.setattr(data, "MAX_FRAMES", 5)
    for t in range(21):
        Image.new("RGB", (8, 8), (t, 255, 255)).save(tmp_path / f"{t}.png")
    for thin, expected in {True: [0, 5, 10, 15, 20], False: list(range(21))}.items():
        [batch] = batches(
            open_clips([tmp_path]), 1, Config(image_size=32), descriptions=Numbered(), thin=thin
        )
        assert batch.frames[:, 0, 0, 0].tolist() == batch.D.flatten().tolist() == expected


def test_an_unclear_order_is_refused(tmp_path):
    for name in ("0.04", "0.2"):
        Image.fromarray(BASE).save(tmp_path / f"t_{name}.png")
    with pytest.raises(UserError, match="order of the frames"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["{}.png", "frame_{}.png", "t={}.png"])
def test_negative_numbers_are_not_read_backwards(tmp_path, name):
    for t in (-3, -2, -1):
        Image.fromarray(BASE).save(tmp_path / name.format(t))
    with pytest.raises(UserError, match="may be negative"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["frame-{}.png", "-7fQ_{}.png", "take - {}.png"])
def test_a_dash_that_divides_a_name_is_no_minus(tmp_path, name):
    for t in (1, 2, 3):
        Image.fromarray(BASE).save(tmp_path / name.format(t))
    assert len(read(tmp_path)) == 3


def test_two_cameras_are_not_read_as_one_clip(tmp_path):
    for t in range(6):
        Image.fromarray(BASE).save(tmp_path / f"{500 + 40 * t}_cam0.png")
    assert len(read(tmp_path)) == 6
    for t in range(6):
        Image.fromarray(BASE).save(tmp_path / f"{503 + 40 * t}_cam1.png")
    with pytest.raises(UserError, match="several cameras"):
        read(tmp_path)


def test_full_shared_memory_is_an_error_and_drops_no_clip(tmp_path, monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    Image.fromarray(BASE).save(tmp_path / "1.png")
    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(UserError, match="shared memory is full"):
        list(batches(open_clips([tmp_path] * 2), 2, Config(image_size=32), workers=2))
    assert list(
        batches(open_clips([tmp_path] * 2), 2, Config(image_size=32), workers=0)
    )  # as it advises


def test_the_cache_is_bounded_and_changes_no_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 2.5 * 2 * 3 * 37 * 37)  # two and a half clips
    for n in range(4):
        synthetic.write_clip(tmp_path / str(n), 2, 16, 16, "png", n)
    dataset = data.ClipDataset(
        open_clips(sorted(tmp_path.iterdir())), Config(image_size=32), augment_seed=0
    )
    [first] = data.load_batches(dataset, [range(4)])
    dataset[0].frames.zero_()  # as a fork's augmentation may
    [second] = data.load_batches(dataset, [range(4)])
    assert torch.equal(first.frames, second.frames) and len(dataset.cached_load_frames.kept) == 2


def test_a_title_that_is_not_utf8_and_a_name_like_a_pattern(tmp_path):
    synthetic.write_video(tmp_path / "a.mkv", FRAMES)
    (path := tmp_path / "http:%d.mkv").write_bytes(
        (tmp_path / "a.mkv").read_bytes().replace(b"Lavf", b"s\xfc\xdf!")
    )
    assert len(read(path)) == 20


@pytest.mark.parametrize("suffix", ["webp", "png", "tiff"])
def test_an_animated_picture_is_no_frame(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / f"1.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(UserError, match="holds several"):
        list(read_frames(*open_clips([tmp_path])))


def write_two_tracks(path, defaults):
    with av.open(path, "w") as container:
        streams = [container.add_stream("libx264", 25, width=n, height=n) for n in (16, 32)]
        for index in defaults:
            streams[index].disposition = av.stream.Disposition.default.value
        for _ in range(3):
            for stream in streams:
                picture = np.zeros((stream.cctx.height, stream.cctx.width, 3), np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        for stream in streams:
            container.mux(stream.encode())
    return path


def test_the_default_track_is_the_video(tmp_path):
    assert read(write_two_tracks(tmp_path / "a.mkv", [1])).shape == (3, 32, 32, 3)
    for name, defaults in (("b.mkv", []), ("b.ts", []), ("c.mkv", [0, 1])):
        with pytest.raises(UserError, match="several video tracks"):
            read(write_two_tracks(tmp_path / name, defaults))


@pytest.mark.parametrize("packing, is_flat", [(3, False), (4, False), (6, True)])
def test_a_3d_video_is_refused(tmp_path, packing, is_flat):
    with av.open(tmp_path / "a.mp4", "w") as container:
        options = {"x264opts": f"frame-packing={packing}"}
        stream = container.add_stream("libx264", 25, options, width=64, height=48)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(BASE)) + stream.encode())
    if is_flat:
        assert len(read(tmp_path / "a.mp4")) == 1
    else:
        with pytest.raises(UserError, match="3D video"):
            read(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    "name, is_a_frame",
    [
        ("f3.JFIF", True),
        ("f3.png.part", True),
        (".f3.png.icloud", True),
        ("f2.png.json", False),
        ("._f3.png", False),
        ("f3.json", False),
        ("cover.heic", False),
    ],
)
def test_no_frame_is_left_out_for_its_suffix(tmp_path, name, is_a_frame):
    for n in (1, 2, 4):
        Image.fromarray(BASE).save(tmp_path / f"f{n}.png")
    (tmp_path / name).touch()
    if is_a_frame:
        with pytest.raises(UserError, match="is named like a frame"):
            read(tmp_path)
    else:
        assert len(read(tmp_path)) == 3
