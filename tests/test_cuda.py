import json
from functools import partial

import pytest
import torch
from helpers import describe_flags, finetune_flags, pretrain_flags
from jobs import launch
from test_commands import assert_same_first_step

launch = partial(launch, real=True)
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize(
    "ranks", [1, pytest.param(2, marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs"))]
)
def test_every_stage_runs_on_the_gpu(inputs, out, precision, ranks):
    run, options = out / "gpu", ["--precision", precision, "--chunk-frames", 6, "--workers", 2]
    launch("describe.py", *describe_flags(inputs, run), ranks=ranks)
    assert (
        "(cuda, "
        in launch("pretrain.py", *pretrain_flags(inputs, run), *options, ranks=ranks).stderr
    )
    launch("finetune.py", *finetune_flags(run), *options, "--small-vocab", ranks=ranks)
    assert (
        json.loads(launch("evaluate.py", "--out", run, "--json", ranks=ranks).stdout)["sentences"]
        == 3
    )


def test_the_gpu_gives_the_cpus_loss_and_gradients(inputs, out, monkeypatch):
    launch("tests/first_step.py", inputs, out / "gpu", "eval", "fp32", ranks=min(2, GPUS))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch("tests/first_step.py", inputs, out / "cpu", "eval", "fp32")
    assert_same_first_step(out / "cpu", out / "gpu")
