"""The backbone's 3 x 3 convolutions with a quarter of the multiplications, for a CPU with AVX2.

This is Winograd's method F(4 x 4, 3 x 3). With three fixed matrices, A, B and G, a tile of 6 x 6
pixels gives 4 x 4 outputs:

    outputs = Aᵀ [(G kernel Gᵀ) ⊙ (Bᵀ tile B)] A

That takes 36 products for each pair of channels, where the plain way takes 16 x 9.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX2"  # the only kind that it was timed on
MIN_CHANNELS = 64  # with fewer, to transform the tiles takes longer than it saves,
MIN_TILES = 64  # and with fewer of these, so does transforming the kernels
TILES_AT_ONCE = 256  # which stay in the cache


def on_both_sides(rows: list[list[float]]) -> Tensor:
    """From a matrix K, the one that takes a flattened square X to the flattened K X Kᵀ."""
    K = torch.tensor(rows, dtype=torch.float32)
    return torch.kron(K, K)


TILE_TRANSFORM = on_both_sides(  # from Bᵀ, (36, 36)
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = on_both_sides(  # from G, (36, 9)
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
OUTPUT_TRANSFORM = on_both_sides(  # from Aᵀ, (16, 36)
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


class WhereFaster(TorchFunctionMode):
    """Within `with WhereFaster():`, each nn.Conv2d that gains from the method uses it."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), options: dict | None = None
    ) -> Any:
        is_from_layer = function is F.conv2d and len(args) == 7  # a layer passes every argument
        if is_from_layer and is_faster(*args):
            images, weight = args[:2]
            return convolution(images, weight)
        return function(*args, **(options or {}))


def is_faster(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> bool:
    is_usual = settings == ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups
    if not is_usual or bias is not None or weight.shape[2:] != (3, 3) or images.dim() != 4:
        return False
    if images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False  # in 16 bits, the transforms would lose too many digits

    N, C, height, width = images.shape
    fills_a_tile = min(height, width) >= 4
    return fills_a_tile and C >= MIN_CHANNELS and N * tiles_in_one(images) >= MIN_TILES


# As an operator of its own, it is one step to autograd, and a chunk can keep just its output.
@torch.library.custom_op("mmslt::convolution", mutates_args=())
def convolution(images: Tensor, weight: Tensor) -> Tensor:
    """F.conv2d(images, weight, padding=1). (N, C, height, width) -> (N, C_out, height, width)"""
    C_out, C = weight.shape[:2]
    kernels = weight.permute(2, 3, 1, 0).reshape(9, C * C_out)
    kernels = (KERNEL_TRANSFORM @ kernels).view(36, C, C_out)

    outputs = empty_outputs(images, weight)
    for some_images, some_outputs in in_groups(images, outputs):
        tiles = transform(TILE_TRANSFORM, cut_into_tiles(some_images, border=1))  # (tiles, 36, C)
        products = tiles.transpose(0, 1) @ kernels  # (36, tiles, C_out), summed over C
        paste_tiles(transform(OUTPUT_TRANSFORM, products.transpose(0, 1)), some_outputs)
    return outputs


@convolution.register_fake  # from which torch.compile learns the shape
def empty_outputs(images: Tensor, weight: Tensor) -> Tensor:
    N, _, height, width = images.shape
    shape = (N, len(weight), height, width)
    return torch.empty(shape, dtype=images.dtype, memory_format=torch.channels_last)


def weight_gradient(images: Tensor, gradient: Tensor) -> Tensor:
    """The steps from the kernels to the outputs, backwards. `gradient` is that of the outputs."""
    C = images.shape[1]
    C_out = gradient.shape[1]
    kernels = images.new_zeros(36, C, C_out)
    for some_images, some_gradient in in_groups(images, gradient):
        tiles = transform(TILE_TRANSFORM, cut_into_tiles(some_images, border=1))
        products = transform(OUTPUT_TRANSFORM.T, cut_into_tiles(some_gradient, border=0))
        kernels.baddbmm_(tiles.permute(1, 2, 0), products.transpose(0, 1))  # adds up all the tiles

    kernels = KERNEL_TRANSFORM.T @ kernels.view(36, C * C_out)
    return kernels.view(3, 3, C, C_out).permute(3, 2, 0, 1)


def save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    images, weight = ctx.saved_tensors
    for_images = None
    for_weight = None
    if ctx.needs_input_grad[0]:  # a convolution too, with each kernel turned around
        for_images = convolution(gradient, weight.flip(2, 3).transpose(0, 1))
    if ctx.needs_input_grad[1]:
        for_weight = weight_gradient(images, gradient)
    return for_images, for_weight


convolution.register_autograd(backward, setup_context=save_inputs)


def tiles_in_one(images: Tensor) -> int:
    height, width = images.shape[2:]
    return math.ceil(height / 4) * math.ceil(width / 4)


def in_groups(images: Tensor, outputs: Tensor) -> list[tuple[Tensor, Tensor]]:
    size = math.ceil(TILES_AT_ONCE / tiles_in_one(images))
    return list(zip(images.split(size), outputs.split(size), strict=True))


def cut_into_tiles(images: Tensor, border: int) -> Tensor:
    """Each square of 4 x 4 pixels, with a border. (N, C, height, width) -> (tiles, side², C)"""
    _, C, height, width = images.shape
    right = border + -width % 4  # to fill the last tile
    below = border + -height % 4
    padded = F.pad(images, (border, right, border, below))

    side = 4 + 2 * border
    tiles = padded.unfold(2, side, 4).unfold(3, side, 4)  # (N, C, rows, columns, side, side)
    return tiles.permute(0, 2, 3, 4, 5, 1).reshape(-1, side * side, C)


def paste_tiles(tiles: Tensor, images: Tensor) -> None:
    """Write tiles without borders, (tiles, 16, C), into the images."""
    N, C, height, width = images.shape
    rows = math.ceil(height / 4)
    columns = math.ceil(width / 4)
    tiles = tiles.view(N, rows, columns, 4, 4, C).transpose(2, 3)
    pixels = tiles.reshape(N, 4 * rows, 4 * columns, C)
    images.copy_(pixels[:, :height, :width].permute(0, 3, 1, 2))


def transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """(m, n) times each of (tiles, n, C) -> (tiles, m, C). `@` would first copy all the tiles."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)
