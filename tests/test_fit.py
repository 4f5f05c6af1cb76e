"""Clips of another shape than the training clips. The signer must stay in the picture."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import batches, call, clips_of, describe_flags, open_clips, pretrain_flags, saved
from hypothesis import given
from hypothesis import strategies as st
from jobs import launch
from test_footage import record
from test_week import SMALL

import describe
import pretrain
from benchmarks import synthetic
from model import Config
from support.descriptions.jobs import Recipe, views
from support.descriptions.store import Store
from support.reading.arguments import entry_for
from support.reading.clips import open_clip
from support.reading.shapes import Shape, crop_or_pad, fitted_shape, typical_aspect
from support.runs.network import with_authors_data

SIDES = st.integers(8, 200)


@given(SIDES, SIDES, st.floats(0.4, 2.5))
def test_by_default_every_row_is_kept_and_the_centre_stays(height, width, aspect):
    frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    fitted = crop_or_pad(frame, fitted_shape(Shape(height, width), aspect, "height"))
    assert len(fitted) == height
    assert fitted.shape[1] == pytest.approx(aspect * height, rel=0.021, abs=0.5)

    narrow, wide = sorted([frame, fitted], key=lambda x: x.shape[1])
    left = (wide.shape[1] - narrow.shape[1]) // 2
    assert np.array_equal(wide[:, left : left + narrow.shape[1]], narrow)


def test_the_padding_has_the_backgrounds_colour_though_an_elbow_touches_the_edge():
    frame = np.full((16, 9, 3), (30, 200, 60), np.uint8)
    frame[8:11, :4] = (220, 160, 140)
    padded = crop_or_pad(frame, Shape(16, 29))
    assert (padded[:, :10] == (30, 200, 60)).all() and (padded[:, 19:] == (30, 200, 60)).all()


@pytest.mark.parametrize(
    "fit, upright, wide",
    [
        ("height", (1920, 3413), (900, 1600)),
        ("crop", (608, 1080), (900, 1600)),
        ("none", (1920, 1080), (900, 2000)),
    ],
)
def test_the_three_rules(fit, upright, wide):
    assert fitted_shape(Shape(1920, 1080), 16 / 9, fit) == upright
    assert fitted_shape(Shape(900, 2000), 16 / 9, fit) == wide


@pytest.mark.parametrize("fit, is_seen", [("height", True), ("crop", False), ("none", True)])
def test_a_head_at_the_top_of_an_upright_clip_reaches_the_model(fit, is_seen):
    frames = np.zeros((1, 160, 90, 3), np.uint8)
    frames[:, 16:32, 35:55] = 255
    [batch] = batches([open_clip(entry_for(frames))], 1, Config(aspect=16 / 9, fit=fit))
    assert (batch.frames.max() == 255) == is_seen


@pytest.mark.parametrize("count, period", [(3, 3), (90, 3), (64, 2), (600, 3), (3000, 5)])
def test_the_stored_shape_is_that_of_most_clips(count, period):
    upright, wide = np.zeros((1, 16, 9, 3), np.uint8), np.zeros((1, 9, 16, 3), np.uint8)
    entries = [entry_for(wide if n % period else upright) for n in range(count)]
    assert typical_aspect([*entries, entry_for(wide), entry_for("absent.mp4")]) == 16 / 9


@pytest.fixture
def mixed(inputs, tmp_path):
    """The usual data, with an upright clip first in train, and two odd clips in test."""
    data = shutil.copytree(inputs / "data", tmp_path / "data")
    for name in ("train0", "test1"):
        shutil.rmtree(data / name)
        synthetic.write_clip(data / name, 3, 80, 36, "png", seed=5)
    synthetic.write_clip(data / "wide.mp4", 6, 32, 64, "mp4", seed=6)
    (data / "test.csv").write_text((data / "test.csv").read_text().replace("test2", "wide.mp4"))
    return data


def test_the_mllm_describes_the_picture_that_the_network_gets(inputs, mixed, tmp_path):
    out = tmp_path / "run"
    call(describe, *describe_flags(inputs, out), "--data", mixed, "--limit", 1)
    call(describe, *describe_flags(inputs, out), "--data", mixed)
    call(pretrain, *pretrain_flags(inputs, out), "--data", mixed, *SMALL)
    recipe = Recipe.from_settings(Store(out).settings | {"frame_size": 0})
    assert recipe.aspect == saved(out, "pretrain").header.settings["aspect"] == 36 / 40

    clip = clips_of(mixed)[0]
    shown = open_clip(entry_for([frame for [frame] in views(clip, recipe)]))
    [described] = batches([shown], 1, Config(image_size=32))
    [trained_on] = batches([clip], 1, Config(image_size=32, aspect=recipe.aspect))
    assert shown.pixels.shape == (3, 80, 72, 3)
    assert torch.equal(described.frames, trained_on.frames)


def test_a_store_from_before_keeps_its_whole_frames(inputs, mixed, out):
    with closing(sqlite3.connect(out / "descriptions/descriptions.sqlite")) as db, db:
        db.execute("UPDATE settings SET json = json_remove(json, '$.aspect', '$.fit')")
        db.execute("PRAGMA user_version = 3")
    call(describe, *describe_flags(inputs, out), "--data", mixed)
    recipe = Recipe.from_settings(Store(out).settings | {"frame_size": 0})
    [frame] = next(views(clips_of(mixed)[0], recipe))
    assert frame.shape == (80, 36, 3)


@pytest.mark.parametrize("fit, reshaped", [([], 2), (["--fit", "none"], 0)])
def test_the_result_counts_the_clips_of_every_rank(trained, mixed, tmp_path, fit, reshaped):
    checkpoint = trained / "finetune/best.safetensors"
    flags = ["--checkpoint", checkpoint, "--data", mixed, "--out", tmp_path, "--max-new-tokens", 4]
    job = launch("evaluate.py", *flags, *fit, "--json", ranks=2)
    found = json.loads(job.stdout)
    assert (found["resampled"], found["reshaped"]) == (0, reshaped)
    if reshaped:
        assert "test1 is padded from 36x80 to 72x80" in job.stderr  # on the second rank
        assert "0 were resampled and 2 reshaped" in (tmp_path / "eval/test.html").read_text("utf-8")


@pytest.mark.parametrize("lang, frames, width", [("de", 10, 52), ("zh_CN", 12, 64), ("en", 20, 96)])
def test_the_authors_checkpoint_fits_videos_and_leaves_folders(tmp_path, lang, frames, width):
    picture = synthetic.picture(np.random.default_rng(0), 64, 96)
    record(tmp_path / "a.mp4", range(20), rate=50, frame=lambda t: picture)
    synthetic.write_clip(tmp_path / "folder", 5, 64, 96, "png", seed=0)
    video, folder = open_clips([tmp_path / "a.mp4", tmp_path / "folder"])

    config = with_authors_data(Config(image_size=32), lang)
    for clip, T, aspect in ((video, frames, width / 64), (folder, 5, None)):
        [found] = batches([clip], 1, config)
        [expected] = batches([clip], 1, Config(image_size=32, aspect=aspect))
        assert found.lengths == [T] and torch.equal(found.frames[0], expected.frames[0])
