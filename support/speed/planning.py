"""Fitting a training step to the device: how ψ_vis splits the frames, and what each chunk keeps."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import nn

from model import MMSLT
from support import ranks
from support.runs.options import RunOptions
from support.runs.preflight import Longest
from support.speed import memory
from support.speed.chunks import InChunks, Keeps
from support.speed.memory import Activations
from support.speed.padding import skip_padding

USABLE = 0.7  # the share of the memory that a run plans for
BEST_CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px, where a batch is not taken whole
MIN_CHUNK = 16  # frames. With fewer, BatchNorm's statistics would be poor.
PROCESS_BYTES = 1.0e9  # on a CPU: Python, its libraries and the data set's lists
GAP_CHUNKS = 1.5  # on a CPU: the gaps in the heap, and a chunk's gradients, as so many chunks
HEAP_LIMIT = 0.85  # of the usable memory. A heap above that gives back what it has freed.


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
        convolution_bytes = self.frame.convolutions * N / count

        # The last chunk keeps all. Of the others, as many as fit keep their convolutions, which
        # saves the most time for the memory. With any room left, those too keep all.
        plan: list[Keeps] = ["none"] * count
        plan[-1] = "all"
        room -= whole_bytes
        for i in reversed(range(count - 1)):
            if convolution_bytes > room:
                return plan
            plan[i] = "convolutions"
            room -= convolution_bytes
        for i in reversed(range(count - 1)):
            if whole_bytes - convolution_bytes > room:
                return plan
            plan[i] = "all"
            room -= whole_bytes - convolution_bytes
        return plan


def fit_to_device(
    model: MMSLT, args: RunOptions, longest: Longest, also_on_device: nn.Module | None = None
) -> None:
    """Put the backbone in an InChunks, and apply --compile. On a CPU, ψ_enc skips the padding."""
    to_compile = [model.psi_enc, model.psi_dec]
    if model.psi_vis is not None and model.config.feature_width is None:
        backbone = model.psi_vis.backbone
        to_compile.append(backbone)
        model.psi_vis.backbone = in_chunks(backbone, model, args, longest, also_on_device)

    if args.compile:
        for part in to_compile:
            part.compile(dynamic=True)  # in place, so that the weights keep their names
    elif ranks.device().type == "cpu" and model.lm.config.is_encoder_decoder:
        skip_padding(model)  # a GPU would have to stop, to say which steps are real


def in_chunks(
    backbone: nn.Module,
    model: MMSLT,
    args: RunOptions,
    longest: Longest,
    also_on_device: nn.Module | None,
) -> InChunks:
    device = ranks.device()
    chunked = InChunks(backbone)
    chunked.is_compiled = args.compile
    chunked.was_trained_in_bf16 = args.dtype == torch.bfloat16
    S = args.image_size

    # Measure what a frame and a token leave for the backward pass.
    dtype = args.dtype
    model.train()
    backbone.train()  # even if ψ_vis is frozen for now
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        run = functools.partial(chunked.run, update_statistics=False)
        frame = memory.measure_activations(run, torch.zeros(4, 3, S, S, device=device))
        token = token_activations(model)

    usable = USABLE * min(ranks.from_each(memory.device_bytes()))
    clips = args.batch_size / ranks.SIZE
    language = clips * language_bytes(model, args, longest, token)
    free = usable - weight_bytes(model, also_on_device) - language
    if dtype != torch.float32:
        free -= autocast_bytes(model, args)

    chunk = args.chunk_frames
    if chunk is None:
        best = BEST_CHUNK[device.type] * (224 / S) ** 2
        half_the_room = free / frame.total / 2
        chunk = math.ceil(min(best, max(MIN_CHUNK, half_the_room)))

    if device.type == "cpu":
        free -= PROCESS_BYTES + GAP_CHUNKS * chunk * frame.total
        chunked.max_heap_bytes = HEAP_LIMIT * usable
        chunked.language_bytes = language
    if args.chunk_frames:  # the flag asks for the least memory
        # With no room for more, the planner lets only the last chunk keep its activations.
        free = 0

    chunked.max_eval_frames = chunk
    chunked.plan = Planner(chunk, free, memory.input_bytes(S), frame, device.type == "cuda")
    return chunked


def token_activations(model: MMSLT) -> Activations:
    """What the layers that read SE keep for one of its steps."""
    lm = model.lm
    layers = lm.get_encoder() if lm.config.is_encoder_decoder else lm.get_decoder()
    steps = torch.zeros(4, 1, lm.config.hidden_size, dtype=lm.dtype, device=lm.device)
    return memory.measure_activations(lambda SE: layers(inputs_embeds=SE), steps)


def weight_bytes(model: MMSLT, also_on_device: nn.Module | None) -> float:
    """A weight that trains also has a gradient, and two averages in AdamW."""
    weights = set(model.parameters())
    if also_on_device is not None:
        weights |= set(also_on_device.parameters())
    return sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)


def autocast_bytes(model: MMSLT, args: RunOptions) -> float:
    """The 16-bit copies of the language model's matrices, which the backward pass needs."""
    in_use = model.psi_enc if args.stage == "pretrain" else model.lm
    layers = [layer for layer in in_use.modules() if isinstance(layer, nn.Linear)]
    return sum(2 * layer.weight.numel() for layer in layers if layer.weight.itemsize == 4)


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
