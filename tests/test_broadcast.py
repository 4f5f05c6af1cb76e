"""Video from phones, browsers, television and archives."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from helpers import SHARED, batches, needs_shared, open_clips
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_footage import numbers, record, remux

from benchmarks import synthetic
from model import Config
from support.errors import UserError
from support.reading.clips import read_frames

CODECS = {
    "a.mpg": "mpeg2video",
    "a.ts": "mpeg2video",
    "a.mts": "libx264",
    "a.wmv": "msmpeg4",
    "a.flv": "libx264",
    "b.flv": "flv",
    "a.ogv": "libvpx",
    "a.mxf": "mpeg2video",
}


def pixels_of(path, **fields):
    return np.array(list(read_frames(*open_clips([path], **fields))), dtype=float)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """With key frames four seconds apart, and in some, frames stored out of order."""
    folder = tmp_path_factory.mktemp("archives")
    options = {"g": "100", "sc_threshold": "1000000000"}
    paths = []
    for name, codec in CODECS.items():
        more = {"bf": "2"} if codec == "mpeg2video" else {}
        if codec == "libx264":
            more = {"sc_threshold": "0"}
        own = {"g": "100"} if codec == "libvpx" else options | more
        paths.append(record(folder / name, range(250), codec=codec, **own))
    return paths


def test_each_container_is_read_whole(archives):
    for clip in open_clips(archives):
        assert numbers(clip, 25) == list(range(250)), clip.name


@given(st.integers(0, 249), st.integers(1, 50))
def test_a_range_is_the_same_slice_in_each(archives, first, count):
    last = min(250, first + count)
    for clip in open_clips(archives[1:], span=(first / 25, last / 25)):
        assert numbers(clip) == list(range(first, last)), clip.name


def test_a_program_stream_is_never_cut(archives):
    with pytest.raises(UserError, match="encode it again"):
        open_clips(archives[:1], span=(8.76, 9))


@pytest.mark.parametrize("name", ["a.wmv", "a.flv", "b.flv", "a.mxf"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_one_that_has_lost_frames_it_declares_is_refused(archives, tmp_path, name, share):
    whole = (archives[0].parent / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UserError, match="truncated|damaged"):
        pixels_of(tmp_path / name)


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\na.ts\n"],
)
def test_a_playlist_is_still_refused(archives, playlist):
    (path := archives[0].with_name("list.mts")).write_text(playlist)
    with pytest.raises(UserError, match="not an mp4"):
        open_clips([path])


def test_two_frames_at_one_time(tmp_path):
    ticks = [t - (t == 5) for t in range(120)]
    whole = record(tmp_path / "whole.webm", range(120), 60, "libvpx", g="30")
    with av.open(whole) as old, av.open(tmp_path / "a.webm", "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [packet for packet in old.demux() if packet.size]
        times = [packet.pts for packet in packets]
        for packet, t in zip(packets, ticks, strict=True):
            packet.pts = packet.dts = times[t]
            packet.stream = stream
            new.mux(packet)

    [clip] = open_clips([tmp_path / "a.webm"])
    assert clip.fps == pytest.approx(60, abs=0.1) and len(numbers(clip, 25)) == 50
    assert numbers(*open_clips([tmp_path / "a.webm"], span=(0.05, 0.2))) == list(range(3, 12))


def test_a_browsers_recording_may_stop_anywhere(tmp_path):
    frames = [synthetic.picture(np.random.default_rng(t), 48, 64) for t in range(20)]
    synthetic.write_video(path := tmp_path / "a.webm", frames, "libvpx", live="1")
    with av.open(path) as container:
        assert container.duration is None
        last = [packet for packet in container.demux() if packet.size][-1]
    whole = path.read_bytes()
    for end in (last.pos - 2, last.pos + 1, last.pos + last.size // 2):
        path.write_bytes(whole[:end])
        assert len(pixels_of(path)) == 19


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.mp4"])
def test_a_broadcast_that_switches_to_wider_pixels(tmp_path, name):
    def prepare(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    narrow = record(tmp_path / "narrow.ts", range(50), g="10", bf="0")
    wide = record(tmp_path / "wide.ts", range(50, 100), prepare=prepare, g="10", bf="0")
    with av.open(tmp_path / name, "w") as both:
        for path in (narrow, wide):
            with av.open(path) as part:
                if not both.streams:
                    both.add_stream_from_template(part.streams.video[0])
                for packet in (packet for packet in part.demux() if packet.size):
                    packet.stream = both.streams[0]
                    both.mux(packet)

    for span, width in (((0.4, 1), 64), ((3, 3.5), 96)):
        assert pixels_of(tmp_path / name, span=span).shape[2] == width


def bar(x):
    frame = np.zeros((96, 256, 3), np.uint8)
    frame[:, x : x + 32] = 255
    return frame


def left_edges(frame):
    bright = frame[:, :, 1] > 127
    rows = bright[bright.any(axis=1)]
    return set(rows[4:-4].argmax(axis=1).tolist())


def woven(t):
    frame = bar(16 * t)
    frame[::2] = bar(16 * t + 8)[::2]  # the later moment
    return frame


@pytest.mark.parametrize("field_order, lag", [(2, 8), (3, 0), (4, 8), (5, 0)])
def test_only_the_container_may_say_that_frames_are_interlaced(tmp_path, field_order, lag):
    def prepare(stream):
        stream.cctx.field_order = field_order

    options = {"x265-params": "lossless=1:log-level=0"}
    path = record(tmp_path / "a.mov", range(6), 25, "libx265", prepare, woven, **options)
    assert [left_edges(frame) for frame in pixels_of(path)] == [{16 * t + lag} for t in range(6)]


def test_an_mpg_with_many_frames_to_a_packet_keeps_its_rate(tmp_path):
    [clip] = open_clips([record(tmp_path / "a.mpg", range(200), bf="3")])
    assert clip.fps == 25
    assert numbers(clip, 25) == list(range(200))


@pytest.mark.parametrize("span", [None, (0.2, 0.4)])
def test_interlaced_frames_show_one_moment(tmp_path, span):
    path = record(tmp_path / "a.mp4", range(12), frame=woven, **{"x264-params": "bff=1", "qp": "4"})
    shown = range(5, 10) if span else range(12)
    assert [left_edges(frame) for frame in pixels_of(path, span=span)] == [{16 * t} for t in shown]


def test_every_range_of_an_interlaced_recording_is_read(tmp_path):
    options = {"x264-params": "tff=1:scenecut=0", "g": "20"}
    path = record(tmp_path / "a.mts", range(150), **options)
    for first in range(0, 140, 7):
        [clip] = open_clips([path], (first / 25, (first + 10) / 25))
        assert numbers(clip) == list(range(first, first + 10))


def pq(light):
    """SMPTE ST 2084, from a share of 10,000 nits."""
    y = light**0.1593017578125
    return ((0.8359375 + 18.8515625 * y) / (1 + 18.6875 * y)) ** 78.84375


def hlg(light):
    """ARIB STD-B67, from a share of a screen's 1,000 nits."""
    light = light * (light @ [0.2627, 0.678, 0.0593]) ** (-1 / 6)  # as it was in the scene
    above = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), above)


@pytest.mark.parametrize(
    "name, trc, curve, white", [("pq", 16, pq, 0.0203), ("hlg", 18, hlg, 0.203)]
)
def test_hdr_gets_the_colours_of_an_ordinary_screen(tmp_path, name, trc, curve, white):
    """HDR has the white of paper at 203 nits, and the wider primaries of BT.2020."""
    colour = np.array([0.2, 0.6, 0.25])
    to_bt2020 = np.array([[0.627, 0.329, 0.044], [0.069, 0.920, 0.011], [0.016, 0.088, 0.896]])
    stored = np.full((32, 32, 3), 255 * curve(white * to_bt2020 @ colour**2.4)).round()

    def tag(stream):
        stream.cctx.color_trc, stream.cctx.color_primaries = trc, 9

    path = tmp_path / "a.mp4"
    record(path, range(2), prepare=tag, frame=lambda t: stored.astype(np.uint8), qp="0")
    error = np.abs(pixels_of(path) - 255 * colour).max()
    assert error < 20 and np.abs(stored - 255 * colour).max() > 2 * error


def test_large_frames_are_converted_in_workers_after_the_main_process_has(tmp_path):
    """FFmpeg converts those in threads, which a forked process does not inherit."""
    synthetic.write_clip(tmp_path / "a.mp4", 2, 720, 1280, "mp4", seed=0)
    clips = open_clips([tmp_path / "a.mp4"] * 2)
    [alone], [forked] = (batches(clips, 2, Config(image_size=32), workers) for workers in (0, 2))
    assert alone.frames.equal(forked.frames)


@needs_shared
def test_the_shared_cases():
    cases = SHARED / "cases/video"
    hdr, sdr = pixels_of(cases / "colours_pq.mov"), pixels_of(cases / "colours_sdr.webm")
    assert np.abs(hdr - sdr).mean() < 4

    counts = {"repeated_time.webm": 14, "last_byte.webm": 25}
    counts |= {"program_stream.mpg": 15, "windows_media.wmv": 15}
    for name, count in counts.items():
        [clip] = open_clips([cases / name])
        assert len(list(read_frames(clip, clip.at_rate(25)))) == count
    assert len(pixels_of(cases / "repeated_time.webm", span=(0, 0.2))) == 12
    for frame in pixels_of(cases / "interlaced.mp4"):
        assert len(left_edges(frame)) == 1


def static(t):
    return np.random.default_rng(t).integers(256, size=(32, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize("name", ["a.wmv", "b.flv", "a.mxf"])
def test_a_hole_in_the_middle_is_refused(tmp_path, name):
    path = record(tmp_path / name, range(200), codec=CODECS[name], frame=static, g="1")
    assert len(pixels_of(path)) == 200
    content = bytearray(path.read_bytes())
    content[2**16 : 2**16 + 2**15] = bytes(2**15)
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        open_clips([path])


def recorded_static(path):
    """40 frames that do not compress, so that most of the file is theirs."""
    if path.suffix == ".gif":
        first, *rest = [Image.fromarray(static(t)) for t in range(40)]
        first.save(path, save_all=True, append_images=rest, duration=40)
    else:
        record(path, range(40), codec=CODECS[path.name], frame=static, g="1", b="4M")
    assert len(pixels_of(path)) == 40
    return path.read_bytes()


@pytest.mark.parametrize("name", ["a.wmv", "a.gif", "a.flv"])
@pytest.mark.parametrize("filling", [b"", bytes(6000)], ids=["cut out", "zeros"])
def test_a_small_lost_part_is_refused_wherever_it_is(tmp_path, name, filling):
    whole = recorded_static(tmp_path / name)
    for start in np.random.default_rng(0).integers(2000, len(whole) - 16_000, size=8):
        (tmp_path / name).write_bytes(whole[:start] + filling + whole[start + 6000 :])
        with pytest.raises(UserError, match="damaged"):
            pixels_of(tmp_path / name)


def test_a_wmv_must_have_just_the_packets_that_it_declares(tmp_path):
    whole = recorded_static(tmp_path / "a.wmv")
    for content in (whole[:-2000], whole + whole):
        (tmp_path / "a.wmv").write_bytes(content)
        with pytest.raises(UserError, match="damaged"):
            open_clips([tmp_path / "a.wmv"])


@pytest.mark.parametrize("name", ["a.wmv", "a.gif"])
def test_a_damaged_header_gives_frames_or_a_message(tmp_path, name):
    whole = recorded_static(tmp_path / name)
    for start in range(0, 140, 4):
        (tmp_path / name).write_bytes(whole[:start] + bytes(4) + whole[start + 4 :])
        try:
            [clip] = open_clips([tmp_path / name])
        except UserError as error:
            assert name in str(error)
        else:
            assert clip.frames == 40


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.webm", "libvpx")])
def test_a_clip_that_starts_between_key_frames_is_refused(tmp_path, name, codec):
    no_other_keys = {"sc_threshold": "0"} if codec == "libx264" else {}
    whole = record(tmp_path / name, range(100), codec=codec, g="20", bf="0", **no_other_keys)
    cut = remux(whole, tmp_path / f"cut_{name}", lambda packets: packets[5:])
    for span in (None, (0, 2)):
        with pytest.raises(UserError, match="its first 15 cannot be decoded"):
            open_clips([cut], span=span)
    assert numbers(*open_clips([cut], span=(0.8, 1.2))) == list(range(25, 35))


def test_an_avi_from_a_pipe_declares_no_length(tmp_path):
    with (tmp_path / "a.avi").open("wb") as file:
        pipe = SimpleNamespace(name="a.avi", write=file.write)  # in which FFmpeg cannot seek
        record(pipe, range(30), codec="mpeg4")
    assert numbers(*open_clips([tmp_path / "a.avi"])) == list(range(30))


@pytest.mark.parametrize("bunch", [2, 3])
def test_frames_that_share_their_times_are_resampled(tmp_path, bunch):
    def sped_up(packets):
        for t, packet in enumerate(packets):
            packet.pts = packet.dts = 40 * (t // bunch)
        return packets

    whole = record(tmp_path / "whole.webm", range(10 * bunch + 1), codec="libvpx")
    [clip] = open_clips([remux(whole, tmp_path / "a.webm", sped_up)])
    assert clip.fps == 25 * bunch
    assert clip.at_rate(25)[:10] == list(range(bunch - 1, 10 * bunch, bunch))  # the last of each
