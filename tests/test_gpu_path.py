"""What only a GPU would run, as far as a CPU can be made to run it."""

import json
import multiprocessing

import pytest
import torch
from helpers import batches, call, clips_of, pretrain_flags, refusal, saved
from jobs import ROOT, launch
from test_commands import assert_same_first_step

import describe
import evaluate
import pretrain
import translate
from model import Config
from support import gpu, hub, ranks
from support.descriptions.jobs import Recipe
from support.reading import check


def test_sync_batchnorm_on_two_ranks_gives_the_step_of_one(even_clips):
    one, two = even_clips / "1", even_clips / "2"
    launch("tests/first_step.py", even_clips, one, "sync", "fp32")
    job = launch("tests/first_step.py", even_clips, two, "sync", "fp32", ranks=2)
    assert int(job.stdout) == 2 * (
        2 * 20 + 2
    )  # stages x (chunks x ResNet's layers + the adapter's)
    assert_same_first_step(one, two, tolerance=0.05)

    ours, theirs = (saved(out, "finetune").tensors for out in (one, two))
    for name in ours:
        if "running_" in name:
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-3, rtol=1e-3)


def test_sync_batchnorm_in_chunks_under_autocast(even_clips):
    job = launch("tests/first_step.py", even_clips, even_clips / "run", "sync", "bf16", ranks=2)
    assert int(job.stdout) == 2 * (2 * 20 + 2)
    for gradients in torch.load(even_clips / "run/gradients.pt"):
        assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of PyTorch with CUDA")
@pytest.mark.parametrize("precision, dtype", [("bf16", "bfloat16"), ("fp16", "float16")])
def test_both_stages_on_fake_cuda_tensors(inputs, precision, dtype):
    found = json.loads(launch("tests/fake_cuda.py", inputs / "lm", precision).stdout)
    assert found.pop("D_hat") == found.pop("logits") == f"cuda torch.{dtype}"
    assert found == dict.fromkeys(
        ["loss", "loss_align", "loss_dm", "loss_slt"], "cuda torch.float32"
    )


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """The driver's file is there, and PyTorch fails as it does with a driver that is too old."""
    ones = torch.ones

    def fail_on_cuda(*args, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")
        return ones(*args, device=device, **options)

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(gpu, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch, "ones", fail_on_cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_a_gpu_that_cannot_be_used_stops_every_command(inputs, trained, out, unusable_gpu):
    commands = {
        describe: ["--data", inputs / "data", "--out", out],
        pretrain: pretrain_flags(inputs, out),
        evaluate: ["--out", trained],
        translate: [inputs / "data/test0", "--out", trained],
    }
    for script, flags in commands.items():
        message = refusal(script, *flags)
        assert "driver on your system is too old" in message and "CUDA_VISIBLE_DEVICES=" in message


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_a_hidden_gpu_leaves_the_cpu_and_says_so(unusable_gpu, monkeypatch, capsys, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert ranks.start().type == "cpu"
    assert capsys.readouterr().err == "Running on the CPU.\n"


def test_cudnn_attention_is_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    ranks.start()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_papers_mllm_is_fp16_on_a_gpu_that_has_bf16(inputs, monkeypatch):
    types = []
    monkeypatch.setattr(ranks, "autocast_type", lambda: torch.bfloat16)
    monkeypatch.setattr(
        hub, "load_model", lambda *_, dtype, **__: types.append(dtype) or torch.nn.Module()
    )
    for mllm in (inputs / "mllm", "HuggingFaceTB/SmolVLM-256M-Instruct"):
        describe.MLLM(Recipe(mllm=str(mllm)), torch.device("cuda"))
    assert types == [torch.float16, torch.bfloat16]


COUNT_LOADS = """
import runpy, sys
from support import torch_files
load = torch_files.load
torch_files.load = lambda path: print(path.name, flush=True) or load(path)
runpy.run_module("pretrain", run_name="__main__")
"""


def test_the_authors_descriptions_are_opened_once_a_rank(even_clips):
    for split in ("train", "dev"):
        clips = clips_of(even_clips / "data", split)
        features = {clip.name: {"bert_feat": torch.randn(clip.frames, 8)} for clip in clips}
        torch.save(features, even_clips / f"phoenix_SLdescriptions.{split}")
    script = even_clips / "count.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})" + COUNT_LOADS)
    flags = [*pretrain_flags(even_clips, even_clips / "run"), "--descriptions-from", even_clips]
    flags += ["--no-video", "--no-mapper", "--workers", 2, "--epochs", 2]
    opened = launch(script, *flags, ranks=2).stdout
    assert opened.count(".train") == opened.count(".dev") == 2


def test_workers_are_forked_whatever_pythons_default(inputs, monkeypatch):
    class Local:  # which could not be pickled for a worker that starts anew
        def features(self, clip):
            return torch.zeros(clip.frames, 1).numpy()

    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        config = Config(image_size=32)
        [batch] = batches(clips_of(inputs / "data"), 8, config, workers=2, descriptions=Local())
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert len(batch.D) == 47


def test_data_py_leaves_the_checksums_for_training(inputs, out, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # so the files are old enough for the cache
    call(check, "--data", inputs / "data", "--out", out)
    monkeypatch.delattr("hashlib.file_digest")
    call(pretrain, *pretrain_flags(inputs, out), "--no-video", "--no-mapper")
    assert saved(out, "pretrain").header.footage["train"]
