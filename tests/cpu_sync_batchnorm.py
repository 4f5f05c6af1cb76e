"""Lets PyTorch's own SyncBatchNorm run on CPU ranks, by giving it the five kernels of CUDA.

Like those, they compute in float32 whatever the input's type.
"""

from collections import Counter
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel

calls = Counter()
library = torch.library.Library("aten", "IMPL")


def other_axes(x):
    return [0, *range(2, x.dim())]


def by_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    # CUDA's kernel takes the type of the counts from the running mean, or else from the input.
    assert counts.dtype == (x if running_mean is None else running_mean).dtype
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    centred = x - by_channel(mean, x)
    return (centred * by_channel(invstd * weight, x) + by_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted):
    calls["backward"] += 1
    sum_dy = dy.float().sum(other_axes(x))
    sum_dy_xmu = (dy * (x - by_channel(mean, x))).sum(other_axes(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    along_x = (x - by_channel(mean, x)) * by_channel(invstd**2 * sum_dy_xmu / total, x)
    dx = (dy - by_channel(sum_dy / total, x) - along_x) * by_channel(invstd * weight, x)
    return dx.to(x.dtype)


def install():
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        library.impl(kernel.__name__, kernel, "CPU")

    # The module and DDP each refuse a CPU. The module does take a plug-in's device, by its name.
    forward = torch.nn.SyncBatchNorm.forward
    as_plug_in = patch("torch._C._get_privateuse1_backend_name", lambda: "cpu")
    torch.nn.SyncBatchNorm.forward = as_plug_in(forward)
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
