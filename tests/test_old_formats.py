"""Checkpoints and descriptions as each earlier release wrote them. Its source is taken from git."""

import io
import json
import shutil
import sqlite3
import subprocess
import tarfile
from contextlib import closing

import pytest
import torch
from helpers import (
    ROOT,
    call,
    clips_of,
    describe_flags,
    finetune_flags,
    refusal,
    resnet_flags,
    saved,
    texts_of,
)
from jobs import launch
from PIL import Image

import describe
import evaluate
import finetune
import pretrain
from benchmarks import synthetic
from data import center_crop
from support.files import read_log
from support.reading import pictures
from translate import Translator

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

describing, first, second, [out] = json.loads(sys.argv[1])
av_open, update = av.open, getattr(Run, method)
# PyAV 19 has no such option.
av.open = lambda *args, metadata_errors=None, **options: av_open(*args, **options)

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
        pretrain: [*resnet_flags(inputs, out), *data, "--epochs", 2],
        finetune: [*finetune_flags(out), "--epochs", 2],
    }


def run_in_release(commit, folder, code, lists):
    """Run Python code beside the release's source. It gets these lists of words as JSON."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(folder / "source", filter="data")
    words = json.dumps([[str(word) for word in each] for each in lists])
    check = "import model, os; assert os.path.dirname(model.__file__) == os.path.dirname(__file__)"
    (folder / "source/script.py").write_text(f"{check}\n{code}")
    launch(folder / "source/script.py", words)


@pytest.fixture(scope="module", params=RELEASES)
def old(inputs, tmp_path_factory, request):
    """A finished run of the release, and in half/ each stage after three of its four steps."""
    folder = tmp_path_factory.mktemp("old")
    data = shutil.copytree(inputs / "data", folder / "data")
    synthetic.write_clip(data / "video.mp4", 7, 32, 64, "mp4", 0)  # of another shape than the rest
    for split, clip in (("train", "train4"), ("test", "test0")):
        (data / f"{split}.csv").write_text(
            (data / f"{split}.csv").read_text().replace(clip, "video.mp4")
        )
    run_in_release(
        request.param, folder, WRITE, [*flags(inputs, folder, folder).values(), [folder]]
    )
    assert saved(folder, "finetune").header.format == RELEASES[request.param]
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("script", [pretrain, finetune])
def test_a_half_done_run_ends_as_the_release_would_have(inputs, old, tmp_path, script, monkeypatch):
    # Both sides go without the warp. The first releases rounded a few pixels differently in it, and
    # so small a ResNet would magnify that. So it would the rounding of Winograd's convolution.
    monkeypatch.setattr("support.speed.winograd.IS_FASTER", False)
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
    for name in (
        name for name in ours if "conv.bias" not in name
    ):  # before a BatchNorm its gradient is all rounding
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-5, rtol=1e-3, msg=name)
    assert saved(tmp_path, stage).header.epoch == saved(old, stage).header.epoch


def test_a_finished_run_translates_as_before_and_is_left_alone(inputs, old, tmp_path):
    before = {path: path.read_bytes() for path in old.glob("*/*.safetensors")}
    call(
        evaluate,
        "--out",
        tmp_path,
        "--checkpoint",
        old / "finetune/best.safetensors",
        "--max-new-tokens",
        8,
    )
    assert (tmp_path / "eval/test.txt").read_text() == (old / "eval/test.txt").read_text()
    for script in (pretrain, finetune):
        call(script, *flags(inputs, old, old)[script])
    assert all(path.read_bytes() == content for path, content in before.items())


def test_its_stage_1_starts_a_new_stage_2(old, tmp_path):
    call(finetune, *finetune_flags(tmp_path), "--checkpoint", old / "pretrain/best.safetensors")
    assert torch.equal(
        *(
            x.tensors["psi_dm.0.weight"]
            for x in (saved(tmp_path, "finetune"), saved(old, "pretrain"))
        )
    )


def test_its_store_keeps_every_description(inputs, old, tmp_path, capsys):
    def rows(out):
        with closing(sqlite3.connect(out / "descriptions/descriptions.sqlite")) as db:
            return db.execute("SELECT * FROM frames JOIN features USING (id)").fetchall()

    shutil.copytree(old / "descriptions", tmp_path / "descriptions")
    call(describe, *flags(inputs, old, tmp_path)[describe])
    assert (
        "with 0 new descriptions" in capsys.readouterr().err and rows(tmp_path) == rows(old) != []
    )


def test_a_frame_replaced_since_the_release_described_it_is_noticed(inputs, old, tmp_path, capsys):
    shutil.copytree(old / "descriptions", tmp_path / "descriptions")
    data = shutil.copytree(old / "data", tmp_path / "data")
    Image.new("RGB", (36, 40)).save(
        data / "train6/images0003.png"
    )  # its stamp looked at frames 1, 7 and 12
    assert "train6 has changed" in refusal(pretrain, *flags(inputs, tmp_path, tmp_path)[pretrain])
    call(describe, *flags(inputs, tmp_path, tmp_path)[describe])
    assert "with 1 new descriptions" in capsys.readouterr().err


def test_a_video_keeps_its_descriptions_under_another_ffmpeg(old, monkeypatch):
    clip = clips_of(old / "data")[4]
    monkeypatch.setattr(pictures, "as_shown", lambda frame, _: frame.to_ndarray(format="rgb24") ^ 1)
    assert clip.name == "video.mp4" and len(texts_of(old, clip)) == 7


COMMANDS = """
import importlib, json, sys
import av
av_open = av.open
av.open = lambda *args, metadata_errors=None, **options: av_open(*args, **options)
import torch
torch.nn.functional.dropout = lambda x, *args, **options: x
for script, *flags in json.loads(sys.argv[1]):
    importlib.import_module(script).main(flags)
"""


def test_three_steps_of_each_stage_are_those_of_the_last_release(inputs, out, monkeypatch):
    """With the real augmentation, and from the same weights, which a seed no longer gives."""
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *args, **options: x)
    rate, start = 1e-5, out / "start/pretrain/best.safetensors"  # small steps keep rounding small
    steps = ["--batch-size", 8, "--epochs", 3, "--lr", rate, "--weight-decay", 50]

    def commands(run):
        first = [*resnet_flags(inputs, run), "--descriptions-from", out / "start"]
        first += ["--init-from", start]
        second = [*finetune_flags(run), "--checkpoint", start]
        return [["pretrain", *first, *steps], ["finetune", *second, *steps]]

    describing = ["describe", *describe_flags(inputs, out / "start")]
    starting = ["pretrain", *resnet_flags(inputs, out / "start"), "--epochs", 2]
    run_in_release("eb90ce5", out, COMMANDS, [describing, starting, *commands(out / "old")])
    before = saved(out / "start", "pretrain").tensors
    for script, (stage, *words) in zip((pretrain, finetune), commands(out / "new"), strict=True):
        call(script, *words)
        for ours, theirs in zip(*(read_log(out / x / stage) for x in ("new", "old")), strict=True):
            assert ours == pytest.approx(theirs | {"train_seconds": ours["train_seconds"]}, 1e-3)

        ours, theirs = (saved(out / run, stage, "last").tensors for run in ("new", "old"))
        assert ours.keys() == theirs.keys()
        for name in before:
            # Before a BatchNorm, a bias has only rounding for a gradient, and it moves the mean.
            if not (name.startswith("psi_ma") and name.endswith(("conv.bias", "running_mean"))):
                apart = (ours[name] - theirs[name]).float().norm()
                assert apart <= 0.05 * (theirs[name] - before[name]).float().norm(), name


def other_networks():
    """Flags for the networks that only some releases could store."""
    t5 = ["--lm", "google-t5/t5-small"]
    return {
        "eb90ce5": [
            [*t5, "--backbone", "timm/test_efficientnet", "--temporal", "separate"],
            [*t5, "--backbone", "timm/test_resnet", "--small-vocab"],
            ["--backbone", "timm/test_vit", "--small-vocab"],
        ],
        "caa5d6f": [["--backbone", "regnet_y_400mf"], ["--backbone", "shufflenet_v2_x0_5"]],
    }


@pytest.mark.parametrize("commit", ["eb90ce5", "caa5d6f"])
def test_other_backbones_and_language_models_translate_as_before(inputs, tmp_path, commit):
    commands = []
    for n, network in enumerate(other_networks()[commit]):
        run, search = tmp_path / str(n), ["--max-new-tokens", 8]
        alone = ["--from-scratch", "--no-descriptions"]
        commands.append(["finetune", *resnet_flags(inputs, run), *alone, *network, *search])
        commands.append(["evaluate", "--out", run, "--split", "train", *search])
    run_in_release(commit, tmp_path, COMMANDS, commands)

    for _, _, run, *_ in commands[1::2]:
        lines = (run / "eval/train.txt").read_text().splitlines()
        translator = Translator.load(run / "finetune/best.safetensors", max_new_tokens=8)
        ours = translator.translate([inputs / f"data/train{n}" for n in range(8)])
        assert ours == [line.partition("\t")[2] for line in lines] and any(ours)
