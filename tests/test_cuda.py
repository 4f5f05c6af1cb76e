"""What needs a GPU. One card is enough: two ranks share it, and still talk by NCCL."""

import json
import os
import signal
import sys
import time
from functools import partial

import pytest
import torch
from helpers import describe_flags, finetune_flags, resnet_flags, saved
from jobs import Job, launch
from test_commands import assert_same_first_step
from test_features import extract_flags, on_features

from support.files import connect

launch = partial(launch, fresh=True)
pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")


def sentences_scored(run, ranks=1):
    job = launch("evaluate.py", "--out", run, "--json", "--max-new-tokens", 8, ranks=ranks)
    return json.loads(job.stdout)["sentences"]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_both_stages_run_on_the_gpu(inputs, out, precision, ranks):
    options = ["--precision", precision, "--chunk-frames", 6, "--workers", 2]
    job = launch("pretrain.py", *resnet_flags(inputs, out), *options, ranks=ranks)
    assert "(cuda, " in job.stderr
    launch("finetune.py", *finetune_flags(out), *options, "--small-vocab", ranks=ranks)
    assert sentences_scored(out, ranks) == 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_describing_on_the_gpu_gives_the_texts_of_the_cpu(inputs, tmp_path, ranks):
    def texts(run):
        with connect(run / "descriptions/descriptions.sqlite") as db:
            return [text for (text,) in db.execute("SELECT text FROM frames")]

    launch("describe.py", *describe_flags(inputs, tmp_path), ranks=ranks)
    same = [a == b for a, b in zip(texts(tmp_path), texts(inputs), strict=True)]
    assert sum(same) > 0.8 * len(same)  # fp16 can tip a close choice


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gpu_gives_the_cpus_loss_and_gradients(inputs, out, ranks):
    launch("tests/first_step.py", inputs, out / "gpu", "eval", "fp32", ranks=ranks)
    launch("tests/first_step.py", inputs, out / "cpu", "eval", "fp32", CUDA_VISIBLE_DEVICES="")
    assert_same_first_step(out / "cpu", out / "gpu")


def test_sync_batchnorm_in_chunks_on_two_ranks_gives_the_step_of_one(even_clips):
    for ranks in (1, 2):
        run = even_clips / str(ranks)
        launch("tests/first_step.py", even_clips, run, "sync", "fp32", ranks=ranks)
    assert_same_first_step(even_clips / "1", even_clips / "2", tolerance=0.05)


def test_the_gpu_gives_the_cpus_translations(inputs, trained_resnet):
    """That run was trained on the CPU, so both translate in float32."""
    flags = [inputs / "data/train.csv", "--out", trained_resnet, "--max-new-tokens", 8]
    on_gpu = launch("translate.py", *flags).stdout
    assert on_gpu == launch("translate.py", *flags, CUDA_VISIBLE_DEVICES="").stdout != ""


def test_features_and_a_language_model_in_bf16(inputs, out):
    flags = [*extract_flags(inputs, out), "--descriptions-from", out]
    launch("tools/extract.py", *flags, PYTHONPATH=os.pathsep.join(sys.path))
    launch("pretrain.py", *on_features(inputs, out / "features", out / "run"), "--lm-bf16")
    launch("finetune.py", *finetune_flags(out / "run"))
    assert sentences_scored(out / "run") == 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_saves_and_the_run_resumes(inputs, out, ranks):
    flags = [*resnet_flags(inputs, out), "--epochs", 6, "--workers", 2]
    with Job("pretrain.py", *flags, ranks=ranks, fresh=True) as job:
        while not (out / "pretrain/last.safetensors").exists() and None in job.codes():
            time.sleep(0.01)
        job.kill(job.everything(), signal.SIGTERM)
        assert job.wait(seconds=29) and job.codes() == [143] * ranks, job.stderr
    assert 2 <= saved(out, "pretrain", "last").header.progress.step < 12

    launch("pretrain.py", *flags, ranks=ranks)
    assert saved(out, "pretrain", "last").header.progress.step == 12
