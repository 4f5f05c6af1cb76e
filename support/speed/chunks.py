"""Running the backbone on a few frames at a time: the activations of 16 clips would take 37 GB."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support.speed import allocator, winograd

# Which of its activations a chunk keeps. The backward pass computes the others again.
Keeps = Literal["all", "convolutions", "none"]
# In frames. A CPU is fastest on what fits its cache, but Winograd's method needs many tiles.
EVAL_CHUNK = {"cuda": 128, "cpu": 32 if winograd.IS_FASTER else 8}
LAYOUT = torch.channels_last  # convolutions are fastest with a pixel's channels side by side


class InChunks(nn.Module):
    """Takes the place of a backbone, and keeps its attributes and the names of its weights.

    A backbone treats each frame on its own, so only BatchNorm can tell the chunks from the whole.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = nn.utils.convert_conv2d_weight_memory_format(network, LAYOUT)

        # planning.py sets these five. plan(N) says what each chunk of a step of N frames keeps.
        self.plan: Callable[[int], list[Keeps]] = lambda N: ["all"]
        self.max_eval_frames = math.inf
        self.max_heap_bytes = math.inf
        self.language_bytes = 0.0  # that the language model takes after the last chunk
        self.is_compiled = False

        # Translation has no autocast, but a backbone that has learned in bf16 may go on in it.
        self.was_trained_in_bf16 = False
        self.runs_in_bf16 = False

        self.register_state_dict_post_hook(hide_wrapper)
        self.register_load_state_dict_pre_hook(show_wrapper)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("network"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "network" and isinstance(value, nn.Module | nn.Parameter):
            setattr(self.network, name, value)
        else:
            super().__setattr__(name, value)

    def named_modules(self, *args: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        """The names of parameters come from here, so they have no "network." in them."""
        return self.network.named_modules(*args, **options)

    def forward(self, pixels: Tensor) -> Tensor:
        """(N, 3, S, S) -> (N, C)"""
        if self.training:
            return self.forward_by_plan(pixels, self.plan(len(pixels)))
        size = int(min(EVAL_CHUNK["cuda" if pixels.is_cuda else "cpu"], self.max_eval_frames))
        chunks = pixels.split(size)
        if self.runs_in_bf16:
            with torch.autocast(pixels.device.type, torch.bfloat16):
                return torch.cat([self.run(chunk).float() for chunk in chunks])
        return torch.cat([self.run(chunk) for chunk in chunks])

    def forward_by_plan(self, pixels: Tensor, plan: list[Keeps]) -> Tensor:
        """Chunk i is every n-th frame from i on, so that its BatchNorm sees all the clips."""
        n = len(plan)
        outputs = []
        for i, keeps in enumerate(plan):
            self.limit_heap()
            # Each chunk casts the weights for itself, as it will if it is computed again.
            torch.clear_autocast_cache()
            output = self.run_chunk(pixels[i::n], keeps, is_last=i == n - 1)
            if output.requires_grad:
                output.register_hook(self.limit_heap)  # called as its backward pass starts
            outputs.append(output)
        self.limit_heap(room=self.language_bytes)

        V = outputs[0].new_empty(len(pixels), *outputs[0].shape[1:])
        for i, output in enumerate(outputs):
            V[i::n] = output
        return V

    def run_chunk(self, pixels: Tensor, keeps: Keeps, is_last: bool) -> Tensor:
        """Only the last chunk, which always keeps all, moves BatchNorm's running statistics."""
        if keeps == "all":
            return self.run(pixels, update_statistics=is_last)

        run = functools.partial(self.run, update_statistics=False)
        if keeps == "none":
            return checkpoint(run, pixels, use_reentrant=False)
        contexts = functools.partial(create_selective_checkpoint_contexts, is_costly_convolution)
        return checkpoint(run, pixels, use_reentrant=False, context_fn=contexts)

    def run(self, pixels: Tensor, update_statistics: bool = True) -> Tensor:
        pixels = pixels.contiguous(memory_format=LAYOUT)
        use_winograd = winograd.IS_FASTER and pixels.is_cpu and not self.is_compiled
        with winograd.WhereFaster() if use_winograd else nullcontext():
            if update_statistics:
                return self.network(pixels)
            # BatchNorm is given copies to update. With none, SyncBatchNorm fails under autocast.
            copies = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
            return torch.func.functional_call(self.network, copies, pixels)

    def limit_heap(self, gradient: Tensor | None = None, room: float = 0) -> None:
        if self.max_heap_bytes < math.inf:
            allocator.give_back_above(self.max_heap_bytes - room)


def is_costly_convolution(context: object, operator: object, *args: Any, **options: Any) -> bool:
    """Whether a chunk that keeps its "convolutions" keeps the output of this operator."""
    if operator is torch.ops.mmslt.convolution.default:  # winograd.py's
        return True
    if operator is not torch.ops.aten.convolution.default:
        return False
    image, _, bias = args[:3]
    is_first_layer = image.shape[1] == 3  # whose output is large, and cheap to compute again
    has_bias = bias is not None  # then no BatchNorm follows, and a ReLU may overwrite the output
    return not is_first_layer and not has_bias


def hide_wrapper(module: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    rename(tensors, old_prefix=f"{prefix}network.", new_prefix=prefix)


def show_wrapper(module: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    rename(tensors, old_prefix=prefix, new_prefix=f"{prefix}network.")


def rename(tensors: dict[str, Tensor], old_prefix: str, new_prefix: str) -> None:
    for name in list(tensors):
        if name.startswith(old_prefix):
            tensors[new_prefix + name.removeprefix(old_prefix)] = tensors.pop(name)
