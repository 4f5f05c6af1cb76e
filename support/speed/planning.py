"""Fitting a training step to the device: how ψ_vis splits the frames, and what each chunk keeps."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import nn

from model import MMSLT
from support import ranks
from support.reading.limits import Longest
from support.runs.options import RunOptions
from support.speed import memory
from support.speed.chunks import InChunks, Keeps
from support.speed.memory import Activations

USABLE = 0.7  # the share of the memory that a run plans for
BEST_CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px, where a batch is not taken whole
MIN_CHUNK = 16  # frames. With fewer, BatchNorm's statistics would be poor.
PROCESS_BYTES = 1.0e9  # on a CPU: Python, its libraries and the data set's lists
HEAP_MARGIN = 1.5  # on a CPU, in chunks: how far the heap can grow between two looks at it


@dataclass(frozen=True)
class Planner:
    """Called with the number of frames in a step, it says what each of their chunks keeps."""

    chunk: int  # frames
    free_bytes: float  # for the frames and their activations
    input_bytes: float  # of a frame
    frame: Activations
    may_take_whole: bool  # a CPU is no faster on one large chunk, and its heap would grow

    def __call__(self, frames: int) -> list[Keeps]:
        # SyncBatchNorm needs the same chunks on every rank, and none of them empty.
        frames_by_rank = ranks.from_each(frames)
        N = max(frames_by_rank)
        room = self.free_bytes - N * self.input_bytes
        if self.may_take_whole and N * self.frame.total <= room:
            return ["all"]
        count = min(math.ceil(N / self.chunk), min(frames_by_rank))
        whole_bytes = self.frame.total * N / count
        lean_bytes = self.frame.convolutions * N / count

        # The last chunk keeps all. Of the others, as many as fit keep their convolutions, which
        # saves the most time for the memory. With any room left, those too keep all.
        plan: list[Keeps] = ["none"] * count
        plan[-1] = "all"
        room -= whole_bytes
        for i in reversed(range(count - 1)):
            if lean_bytes > room:
                return plan
            plan[i] = "convolutions"
            room -= lean_bytes
        for i in reversed(range(count - 1)):
            if whole_bytes - lean_bytes > room:
                return plan
            plan[i] = "all"
            room -= whole_bytes - lean_bytes
        return plan


def fit_to_device(
    model: MMSLT, args: RunOptions, longest: Longest, beside: nn.Module | None = None
) -> None:
    """Put the backbone in an InChunks, and apply --compile. `beside` shares the device's memory."""
    to_compile = [model.psi_enc, model.psi_dec]
    if model.psi_vis is not None:
        backbone = model.psi_vis.backbone
        to_compile.append(backbone)
        model.psi_vis.backbone = in_chunks(backbone, model, args, longest, beside)

    if args.compile:
        for part in to_compile:
            part.compile(dynamic=True)  # in place, so that the weights keep their names


def in_chunks(
    backbone: nn.Module, model: MMSLT, args: RunOptions, longest: Longest, beside: nn.Module | None
) -> InChunks:
    device = ranks.device()
    chunked = InChunks(backbone)
    S = args.image_size

    # Measure what a frame and a token leave for the backward pass.
    dtype = ranks.autocast_type(args.precision)
    model.train()
    backbone.train()  # even if ψ_vis is frozen for now
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        run = functools.partial(chunked.run, update_statistics=False)
        frame = memory.measure_activations(run, torch.zeros(4, 3, S, S, device=device))
        steps = torch.zeros(4, 1, model.lm.config.d_model, device=device)
        token = memory.measure_activations(lambda SE: model.psi_enc(inputs_embeds=SE), steps)

    usable = USABLE * min(ranks.from_each(memory.device_bytes()))
    clips = args.batch_size / ranks.SIZE
    free = (
        usable - weight_bytes(model, beside) - clips * language_bytes(model, args, longest, token)
    )

    chunk = args.chunk_frames
    if chunk is None:
        best = BEST_CHUNK[device.type] * (224 / S) ** 2
        half_the_room = free / frame.total / 2
        chunk = math.ceil(min(best, max(MIN_CHUNK, half_the_room)))

    if device.type == "cpu":
        margin = HEAP_MARGIN * chunk * frame.total
        free -= PROCESS_BYTES + margin
        chunked.max_heap_bytes = usable - margin
    if args.chunk_frames:  # the flag asks for the least memory, so only one chunk is ever kept
        free = 0

    chunked.max_eval_frames = chunk
    chunked.plan = Planner(chunk, free, memory.input_bytes(S), frame, device.type == "cuda")
    return chunked


def weight_bytes(model: MMSLT, beside: nn.Module | None) -> float:
    """A weight that trains also has a gradient, and two averages in AdamW."""
    weights = set(model.parameters())
    if beside is not None:
        weights |= set(beside.parameters())
    return sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)


def language_bytes(model: MMSLT, args: RunOptions, longest: Longest, token: Activations) -> float:
    """What the language model keeps for the backward pass, for one clip."""
    encoder = token.total * longest.frames / 4
    if args.stage == "pretrain":
        return encoder

    # A token takes about twice as much in the decoder, and has four copies of its float32 logits.
    vocabulary = model.lm.config.vocab_size
    if hasattr(model, "vocab"):  # --small-vocab
        vocabulary = len(model.get_buffer("vocab"))
    decoder = (2 * token.total + 4 * 4 * vocabulary) * longest.tokens
    return encoder + decoder
