"""Data sets of features: those of tools.extract, and .npy files from elsewhere."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    LENGTHS,
    batches,
    call,
    clips_of,
    finetune_flags,
    open_clips,
    pretrain_flags,
    refusal,
    saved,
    store_of,
)
from jobs import launch

import evaluate
import finetune
import pretrain
import translate
from benchmarks import synthetic
from support.errors import UserError
from support.reading import check
from support.reading.clips import read_features
from support.runs import settings
from support.runs.checkpoint import Checkpoint
from support.runs.extractor import visual_tensors
from support.runs.network import load_network
from tools import extract


def extract_flags(inputs, folder, data=None):
    flags = ["--data", data or inputs / "data", "--lang", "en", "--no-imagenet", "--image-size", 32]
    return [*flags, "--to", folder / "features", "--out", folder / "cache"]


def on_features(inputs, data, out):
    flags = ["--data", data, "--lm", inputs / "lm", "--out", out]
    return [*flags, "--batch-size", 4, "--epochs", 1, "--lr", 1e-3]


def result_of(out, *flags):
    call(evaluate, "--out", out, "--max-new-tokens", 8, *flags)
    return json.loads((out / "eval/test.json").read_text())


@pytest.fixture(scope="module")
def extracted(inputs, tmp_path_factory):
    """Features whose frames are gone, in a folder that has been moved, and a run on them."""
    folder = tmp_path_factory.mktemp("extracted")
    frames = shutil.copytree(inputs / "data", folder / "frames")
    call(extract, *extract_flags(inputs, folder, frames), "--descriptions-from", inputs)
    shutil.rmtree(frames)
    (folder / "features").rename(folder / "moved")

    call(pretrain, *on_features(inputs, folder / "moved", folder / "run"))
    call(finetune, *finetune_flags(folder / "run"))
    return folder


def test_the_features_are_V_and_D_of_the_frames(inputs, extracted):
    model, _ = load_network(saved(extracted / "run", "finetune"))
    for video, clip in zip(clips_of(inputs / "data"), clips_of(extracted / "moved"), strict=True):
        [batch] = batches([video], 1, model.config)
        V = model.eval().psi_vis(batch.frames).detach().numpy()
        assert (clip.name, clip.text) == (video.name, video.text)
        np.testing.assert_allclose(np.load(clip.path), V, rtol=2e-3, atol=1e-4)

        [D] = (extracted / "moved").glob(f"D/{clip.path.name}")
        true_D = store_of(inputs, video).features(video)
        np.testing.assert_allclose(np.load(D), true_D, rtol=1e-3, atol=1e-4)


def test_a_model_of_features_translates_videos_and_knows_what_it_has_seen(inputs, extracted, out):
    checkpoint = ["--checkpoint", extracted / "run/finetune/best.safetensors"]
    from_features = result_of(out, *checkpoint)
    sentences = (out / "eval/test.txt").read_text()
    assert from_features["features"] and from_features["seen"] == {"train": 0, "dev": 0}
    assert "not the paper&#39;s method" in (out / "eval/test.html").read_text()

    result_of(out, *checkpoint, "--data", inputs / "data")
    assert (out / "eval/test.txt").read_text() == sentences

    leaky = shutil.copytree(inputs / "data", out / "leaky")
    shutil.copy(leaky / "train.csv", leaky / "test.csv")
    assert result_of(out, *checkpoint, "--data", leaky)["seen"]["train"] == 8


def test_videos_and_features_are_translated_in_one_call(inputs, extracted):
    translator = translate.Translator.load(extracted / "run/finetune/best.safetensors", beams=2)
    features = clips_of(extracted / "moved", "test")[0].path
    from_video, from_features = translator.translate([inputs / "data/test0", features])
    assert from_video is not None and from_video == from_features


def test_features_of_another_psi_vis_are_refused(inputs, extracted, trained_resnet, out, capsys):
    features = ["--data", extracted / "moved", "--out", out]
    stage_1 = trained_resnet / "pretrain/best.safetensors"
    stage_2 = trained_resnet / "finetune/best.safetensors"
    assert "not from this model's" in refusal(evaluate, *features, "--checkpoint", stage_2)
    assert "not from the ψ_vis" in refusal(finetune, *features, "--checkpoint", stage_1)
    assert "no mapper for this" in refusal(finetune, *features, "--init-from", stage_2)

    flags = on_features(inputs, extracted / "moved", out)
    assert "--image-size 48 cannot change" in refusal(pretrain, *flags, "--image-size", 48)
    call(pretrain, *flags, "--init-from", stage_2)
    said = capsys.readouterr().err
    assert "New: psi_dm, psi_ma, psi_vis." in said and "The features have" not in said


def test_features_say_which_settings_of_init_from_they_change(extracted, trained_resnet, capsys):
    stage_2 = trained_resnet / "finetune/best.safetensors"
    checkpoint = Checkpoint.read(stage_2)
    checkpoint.header.settings["image_size"] = 48
    args = pretrain.Options(data=str(extracted / "moved"), init_from=str(stage_2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "Checkpoint", SimpleNamespace(read=lambda path: checkpoint))
        args, _ = settings.settle_warm_start(args, set())
    assert f"--image-size {args.image_size}, and the checkpoint had 48" in capsys.readouterr().err


def test_stage_2_on_the_features_of_its_stage_1_on_two_ranks(inputs, trained, out):
    stage_1 = trained / "pretrain/best.safetensors"
    flags = ["--checkpoint", stage_1, "--out", out]
    launch("tools/extract.py", *flags, "--to", out / "features", ranks=2, PYTHONPATH=".")
    launch("finetune.py", *flags, *finetune_flags(out), "--data", out / "features", ranks=2)
    torch.testing.assert_close(
        visual_tensors(saved(out, "finetune").tensors),
        visual_tensors(saved(trained, "pretrain").tensors),
        rtol=0,
        atol=0,
    )

    # A new run on them has seen, through their ψ_vis, the clips that it does not train on itself.
    flags = [*on_features(inputs, out / "features", out / "new"), "--limit", 4]
    assert "without descriptions" in refusal(pretrain, *flags)
    call(pretrain, *flags, "--no-descriptions")
    assert len(saved(out / "new/trial-4", "pretrain").header.footage["train"]) == 8


def test_extraction_resumes_and_loses_nothing(inputs, out, capsys, monkeypatch):
    flags = extract_flags(inputs, out)
    add_V = extract.FeatureFolder.add_V

    def stop_at_the_third(folder, clip, V):
        if clip.name == "train2":
            raise UserError("stopped")
        add_V(folder, clip, V)

    with monkeypatch.context() as patch:
        patch.setattr(extract.FeatureFolder, "add_V", stop_at_the_third)
        refusal(extract, *flags)
    assert "not fully extracted" in refusal(check, "--data", out / "features")

    call(extract, *flags, "--limit", 3, "--descriptions-from", inputs)
    said = capsys.readouterr().err
    assert "9 clips, 7 of them new" in said and "Projected for all 14 clips" in said
    call(pretrain, *on_features(inputs, out / "features", out), "--batch-size", 2, "--limit", 2)
    assert "Projected for all 8 clips" in capsys.readouterr().err

    call(extract, *flags)
    assert "14 clips, 5 of them new" in capsys.readouterr().err
    assert "no descriptions for train3" in refusal(
        pretrain, *on_features(inputs, out / "features", out / "other")
    )
    assert "would drop" in refusal(extract, *flags, "--limit", 3)
    assert "image_size was 32, now 48" in refusal(extract, *flags, "--image-size", 48)
    synthetic.write_descriptions(inputs / "data", out / "others")
    assert "other descriptions" in refusal(extract, *flags, "--descriptions-from", out / "others")
    assert "holds other files" in refusal(extract, *flags, "--to", inputs / "data")
    assert "features already" in refusal(extract, *flags, "--data", out / "features")


def write_keypoints(inputs, folder):
    folder.mkdir()
    for split, lengths in LENGTHS.items():
        shutil.copy(inputs / f"data/{split}.csv", folder)  # whose names have no suffix
        for n, T in enumerate(lengths):
            np.save(folder / f"{split}{n}.npy", np.random.default_rng(T).normal(size=(T, 10)))
    return folder


def test_features_from_elsewhere(inputs, trained, out, capsys):
    data = write_keypoints(inputs, out / "keypoints")
    flags = [*on_features(inputs, data, out), "--lang", "en"]
    assert "add --no-descriptions" in refusal(pretrain, *flags)
    call(pretrain, *flags, "--no-descriptions")
    assert "another kind of clips" in refusal(finetune, "--out", out, "--data", inputs / "data")
    call(finetune, *finetune_flags(out))
    assert not visual_tensors(saved(out, "finetune").tensors)
    assert result_of(out)["features"]

    capsys.readouterr()
    call(translate, data, "--out", out, "--max-new-tokens", 4)
    assert len(capsys.readouterr().out.splitlines()) == 14
    np.save(out / "wide.npy", np.zeros((5, 11)))
    assert "the 10 features" in refusal(translate, out / "wide.npy", "--out", out)
    assert "has no ψ_vis" in refusal(translate, inputs / "data/test0", "--out", out)

    np.save(out / "bare.npy", np.zeros((5, 512)))
    assert "not from this model's" in refusal(translate, out / "bare.npy", "--out", trained)


@pytest.mark.parametrize(
    "array, cause",
    [
        (np.zeros((10, 3)), "with one C"),
        (np.zeros((3, 5, 2)), "must be (T, C)"),
        (np.zeros((0, 10)), "empty"),
        (np.full((3, 10), np.nan), "NaN"),
        (np.array([["a"] * 10]), "real numbers"),
        (np.array([[{}] * 10]), "no .npy file of numbers"),
    ],
)
def test_a_bad_file_of_features_is_named(inputs, tmp_path, array, cause):
    data = write_keypoints(inputs, tmp_path / "data")
    np.save(data / "train1.npy", array)
    message = refusal(check, "--data", data, "--out", tmp_path)
    assert cause in message and "train1.npy" in message


def test_a_range_of_a_file_of_features(tmp_path):
    np.save(tmp_path / "talk.npy", np.arange(100).reshape(-1, 1))
    [clip] = open_clips([tmp_path / "talk.npy"], span=(1, 2), fps=10)
    assert read_features(clip, range(clip.frames)).flatten().tolist() == list(range(10, 20))
    with pytest.raises(UserError, match="--fps"):
        open_clips([tmp_path / "talk.npy"], span=(1, 2))


def test_a_npy_file_beside_a_video_is_not_the_clip(inputs, out):
    data = shutil.copytree(inputs / "data", out / "data")
    (data / "train0").rename(data / "gone")
    (data / "train0.mp4").write_text("damaged")
    np.save(data / "train0.npy", np.zeros((3, 10)))
    assert "train0.mp4" in refusal(pretrain, *pretrain_flags(inputs, out), "--data", data)
