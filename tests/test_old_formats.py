"""Checkpoints and descriptions as each earlier release wrote them. Its source is taken from git."""

import io
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
import pytest
import torch
from helpers import ROOT, call, clips_of, describe_flags, finetune_flags, pretrain_flags, refusal, saved, texts_of
from PIL import Image
import describe
import evaluate
import finetune
import pretrain
from benchmarks import synthetic
from data import center_crop
from support import video
from support.files import read_log

RELEASES = {"caa5d6f": 1, "f37e884": 2, "eb90ce5": 2}  # and the checkpoint format that each writes
WRITE = """
import json, shutil, signal, sys
import av, data, describe, evaluate, finetune, pretrain
try:
    from support.run import Run
    method = "update"
except ImportError:
    from support.state import State as Run
    method = "record"

describing, first, second, out = json.loads(sys.argv[1])
av_open, update = av.open, getattr(Run, method)
av.open = lambda *args, metadata_errors=None, **options: av_open(*args, **options)  # PyAV 19 has no such option

def stop_after_step_3(run, *args, **options):
    if method == "record" and run.step == 2:
        signal.raise_signal(signal.SIGTERM)
    update(run, *args, **options)
    if method == "update" and run.step == 3:
        signal.raise_signal(signal.SIGTERM)

setattr(Run, method, stop_after_step_3)
data.warp = lambda frames, *args: data.center_crop(frames, args[-1])
describe.main(describing)
for stage, flags in ((pretrain, first), (finetune, second)):
    try:
        stage.main(flags)
    except SystemExit:
        shutil.copytree(f"{out}/{stage.__name__}", f"{out}/half/{stage.__name__}")
    stage.main(flags)
evaluate.main(["--out", out, "--max-new-tokens", "8"])
"""


def flags(inputs, old, out):
    data = ["--data", old / "data"]
    return {
        describe: [*describe_flags(inputs, out), *data],
        pretrain: [*pretrain_flags(inputs, out), *data, "--epochs", 2],
        finetune: [*finetune_flags(out), "--epochs", 2],
    }


@pytest.fixture(scope="module", params=RELEASES)
def old(inputs, tmp_path_factory, request):
    """A finished run of the release, and in half/ each stage as it was after three of its four steps."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks the commit {request.param}")
    folder = tmp_path_factory.mktemp("old")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(folder / "source", filter="data")
    data = shutil.copytree(inputs / "data", folder / "data")
    synthetic.write_clip(data / "video.mp4", 7, 32, 64, "mp4", 0)  # of another shape than the rest
    for split, clip in (("train", "train4"), ("test", "test0")):
        (data / f"{split}.csv").write_text((data / f"{split}.csv").read_text().replace(clip, "video.mp4"))
    words = json.dumps([*([str(x) for x in each] for each in flags(inputs, folder, folder).values()), str(folder)])
    done = subprocess.run([sys.executable, "-c", WRITE, words], cwd=folder / "source", capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert saved(folder, "finetune").info["format"] == RELEASES[request.param]
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("script", [pretrain, finetune])
def test_a_half_done_run_ends_as_the_release_would_have(inputs, old, tmp_path, script, monkeypatch):
    # Both sides go without the warp, which rounds a few pixels differently. So small a ResNet would magnify that.
    monkeypatch.setattr("data.warp", lambda frames, _, size: center_crop(frames, size))
    stage = script.Options.stage
    shutil.copytree(old / "half" / stage, tmp_path / stage)
    before = "descriptions" if script is pretrain else "pretrain"
    shutil.copytree(old / before, tmp_path / before)
    call(script, *flags(inputs, old, tmp_path)[script])
    for ours, theirs in zip(read_log(tmp_path / stage), read_log(old / stage), strict=True):
        assert ours == pytest.approx(ours | theirs | {"train_seconds": ours["train_seconds"]}, 1e-3)
    ours, theirs = (saved(out, stage, "last").tensors for out in (tmp_path, old))
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if "conv.bias" not in name):  # before a BatchNorm its gradient is all rounding
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-5, rtol=1e-3, msg=name)
    assert saved(tmp_path, stage).info["epoch"] == saved(old, stage).info["epoch"]


def test_a_finished_run_translates_as_before_and_is_left_alone(inputs, old, tmp_path):
    before = {path: path.read_bytes() for path in old.glob("*/*.safetensors")}
    call(evaluate, "--out", tmp_path, "--checkpoint", old / "finetune/best.safetensors", "--max-new-tokens", 8)
    assert (tmp_path / "eval/test.txt").read_text() == (old / "eval/test.txt").read_text()
    for script in (pretrain, finetune):
        call(script, *flags(inputs, old, old)[script])
    assert all(path.read_bytes() == content for path, content in before.items())


def test_its_stage_1_starts_a_new_stage_2(old, tmp_path):
    call(finetune, *finetune_flags(tmp_path), "--checkpoint", old / "pretrain/best.safetensors")
    assert torch.equal(*(x.tensors["psi_dm.0.weight"] for x in (saved(tmp_path, "finetune"), saved(old, "pretrain"))))


def test_its_store_keeps_every_description(inputs, old, tmp_path, capsys):
    def rows(out):
        with closing(sqlite3.connect(out / "descriptions/descriptions.sqlite")) as db:
            return db.execute("SELECT * FROM frames JOIN features USING (id)").fetchall()

    shutil.copytree(old / "descriptions", tmp_path / "descriptions")
    call(describe, *flags(inputs, old, tmp_path)[describe])
    assert "with 0 new descriptions" in capsys.readouterr().err and rows(tmp_path) == rows(old) != []


def test_a_frame_replaced_since_the_release_described_it_is_noticed(inputs, old, tmp_path, capsys):
    shutil.copytree(old / "descriptions", tmp_path / "descriptions")
    data = shutil.copytree(old / "data", tmp_path / "data")
    Image.new("RGB", (36, 40)).save(data / "train6/images0003.png")  # its stamp looked at frames 1, 7 and 12
    assert "train6 has changed" in refusal(pretrain, *flags(inputs, tmp_path, tmp_path)[pretrain])
    call(describe, *flags(inputs, tmp_path, tmp_path)[describe])
    assert "with 1 new descriptions" in capsys.readouterr().err


def test_a_video_keeps_its_descriptions_under_another_ffmpeg(old, monkeypatch):
    clip = clips_of(old / "data")[4]
    monkeypatch.setattr(video, "upright", lambda frame: frame.to_ndarray(format="rgb24") ^ 1)
    assert clip.name == "video.mp4" and len(texts_of(old, clip)) == 7
