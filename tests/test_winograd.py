"""Winograd's convolution, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Calls
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models import resnet18

from support.speed import winograd
from support.speed.chunks import InChunks

sizes = st.integers(1, 14)


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@given(st.integers(1, 40), sizes, sizes, sizes, sizes, st.booleans())
def test_outputs_and_gradients_for_any_shape(N, C, C_out, height, width, is_channels_last):
    torch.manual_seed(0)
    images = torch.randn(N, C, height, width)
    if is_channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    inputs = [images.requires_grad_(), torch.randn(C_out, C, 3, 3, requires_grad=True)]
    gradient = torch.randn(N, C_out, height, width)

    ours = winograd.convolution(*inputs)
    plain = F.conv2d(*inputs, padding=1)
    assert error(ours, plain) < 1e-4
    our_gradients = torch.autograd.grad(ours, inputs, gradient)
    plain_gradients = torch.autograd.grad(plain, inputs, gradient)
    for one, other in zip(our_gradients, plain_gradients, strict=True):
        assert error(one, other) < 1e-4


def test_pytorchs_own_checks_of_an_operator():
    images = torch.randn(2, 3, 5, 9, requires_grad=True)
    weight = torch.randn(4, 3, 3, 3, requires_grad=True)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    results = torch.library.opcheck(winograd.convolution, (images, weight), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"padding_mode": "reflect"},
        {"dilation": 2},
        {"groups": 2},
        {"bias": True},
        {"kernel_size": (3, 1)},
        {"dtype": torch.float64},
    ],
)
def test_other_layers_are_left_to_pytorch(change):
    layer = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1, "bias": False} | change)
    images = torch.randn(4, 64, 16, 16, dtype=layer.weight.dtype)
    with winograd.WhereFaster():
        ours = layer(images)
    assert torch.equal(ours, layer(images))


@pytest.mark.parametrize("keeps", ["all", "convolutions", "none"])
def test_a_step_of_resnet18_is_the_plain_one(keeps, monkeypatch):
    def step(use_winograd):
        monkeypatch.setattr(winograd, "IS_FASTER", use_winograd)
        torch.manual_seed(0)
        network = resnet18()
        for part in network.modules():
            if hasattr(part, "relu"):  # near zero, rounding would switch a ReLU's gradient off
                part.relu = nn.SiLU()
        backbone = InChunks(network)
        backbone.plan = lambda N: [keeps, "all"]
        V = backbone(torch.randn(16, 3, 64, 64))
        with Calls() as calls:
            (V * torch.randn(V.shape)).sum().backward()
        gradients = torch.cat([weight.grad.flatten() for weight in backbone.parameters()])
        return V, gradients, calls.counts

    V, gradients, calls = step(True)
    plain_V, plain_gradients, plain_calls = step(False)
    assert calls["convolution_backward.default"] < plain_calls["convolution_backward.default"]
    assert error(V, plain_V) < 1e-4
    assert error(gradients, plain_gradients) < 1e-4


def test_autocast_is_left_to_pytorch():
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    images = torch.randn(4, 64, 16, 16)
    with winograd.WhereFaster():
        assert not torch.equal(layer(images), F.conv2d(images, layer.weight, padding=1))
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(layer(images), F.conv2d(images, layer.weight, padding=1))
