import gc
import os
import shutil

# Before PyTorch starts, here and in every command that a test runs: one thread for each of pytest's
# two processes, and float32 by default whatever the CPU, because many tests compare exactly.
os.environ.update(OMP_NUM_THREADS="1", ATEN_CPU_CAPABILITY="avx2")

import pytest
import torch
from helpers import call, describe_flags, finetune_flags, pretrain_flags, resnet_flags, write_inputs
from hypothesis import settings

import describe
import finetune
import pretrain
from benchmarks import synthetic
from model import MMSLT, Config
from support.language import Tokenizer, load_lm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that PyTorch has imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report what is still frozen as leaks


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell, and the tests write hundreds of checkpoints."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Exact comparisons hold on the CPU. test_cuda.py uses the GPU, in processes of its own."""
    if request.path.name != "test_cuda.py":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session", autouse=True)
def no_gpu_in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    call(describe, *describe_flags(folder, folder))
    return folder


@pytest.fixture
def out(inputs, tmp_path):
    """A run's folder, with the descriptions in it."""
    shutil.copytree(inputs / "descriptions", tmp_path / "run/descriptions")
    return tmp_path / "run"


def both_stages(inputs, folder, flags):
    shutil.copytree(inputs / "descriptions", folder / "descriptions")
    call(pretrain, *flags(inputs, folder), "--epochs", 2)
    call(finetune, *finetune_flags(folder), "--epochs", 2)
    return folder


@pytest.fixture(scope="session")
def trained(inputs, tmp_path_factory):
    """A run with both stages done. Tests do not change it."""
    return both_stages(inputs, tmp_path_factory.mktemp("trained"), pretrain_flags)


@pytest.fixture(scope="session")
def trained_resnet(inputs, tmp_path_factory):
    """The same, with the paper's ψ_vis."""
    return both_stages(inputs, tmp_path_factory.mktemp("resnet"), resnet_flags)


@pytest.fixture(scope="session")
def network(inputs):
    """Makes a small network, with LoRA weights that are not zero."""

    def make(lang="en", **changes):
        torch.manual_seed(0)
        base = {
            "lm": str(inputs / "lm"),
            "imagenet": False,
            "image_size": 32,
            "description_width": 24,
        }
        config = Config(**base | changes)
        model = MMSLT(config, load_lm(config.lm))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
        return model.eval(), Tokenizer(config.lm, lang)

    return make


@pytest.fixture
def even_clips(inputs, tmp_path):
    """With even lengths, two chunks hold the same frames on one rank as on two."""
    lengths = {"train": [4, 8, 2, 6, 10, 4, 6, 2], "dev": [2, 4]}
    synthetic.write_dataset(tmp_path / "data", lengths, (40, 36))
    synthetic.write_descriptions(tmp_path / "data", tmp_path)
    for split, each in lengths.items():
        rows = [(f"{split}{n}", f"snow {'wind ' * n}today") for n in range(len(each))]
        synthetic.write_table(tmp_path / f"data/{split}.csv", rows)
    shutil.copytree(inputs / "lm", tmp_path / "lm")
    return tmp_path
