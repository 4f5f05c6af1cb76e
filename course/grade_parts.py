"""The parts that the grader gives points for. Each calls one function on random inputs.

This file is in the students' copy, so it holds inputs and stand-ins, and no solution. A part
imports the code that it checks only when it runs, because that may be any student's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from grade_processes import Numbers, on_two_ranks
from numpy.random import Generator
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

Check = Callable[[Generator], Numbers]


@dataclass(frozen=True)
class Part:
    assignment: int
    points: int
    function: str  # the one that the student writes, as file::name
    check: Check
    tolerance: float

    @property
    def name(self) -> str:
        return self.check.__name__


PARTS: list[Part] = []


def part(assignment: int, points: int, function: str, tolerance: float = 1e-4) -> Callable:
    def register(check: Check) -> Check:
        PARTS.append(Part(assignment, points, function, check, tolerance))
        return check

    return register


def normal(rng: Generator, *shape: int) -> Tensor:
    return torch.tensor(rng.normal(size=shape), dtype=torch.float32, requires_grad=True)


def randomised(module: Any, rng: Generator) -> Any:
    for weight in module.parameters():
        weight.data = normal(rng, *weight.shape).detach() / 2
    return module


def gradient(y: Tensor, x: Tensor) -> Tensor:
    """That of an arbitrary function of y."""
    [found] = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
    return found


@part(1, 3, "model.py::mlp")
def the_mlp(rng: Generator) -> Numbers:
    from model import mlp

    width_in, width_hidden, width_out = rng.choice(range(3, 10), size=3, replace=False).tolist()
    network = randomised(mlp(width_in, width_hidden, width_out), rng)
    return {"the output": network(normal(rng, 9, width_in))}


@part(1, 3, "model.py::average")
def average_pooling(rng: Generator) -> Numbers:
    from model import average

    x = normal(rng, 4, 7, 5)
    lengths = torch.tensor([7, 1, *rng.integers(2, 7, size=2)])
    mean = average(x, torch.arange(7) < lengths.unsqueeze(1))
    return {"the mean": mean, "its gradient": gradient(mean, x)}


@part(1, 7, "model.py::TemporalBlock.forward")
def a_temporal_block(rng: Generator) -> Numbers:
    from model import TemporalBlock

    block = randomised(TemporalBlock(3, 4), rng)
    lengths = [6, *rng.choice(range(8, 24, 2), size=3).tolist()]
    found: Numbers = {}
    for mode in ("eval", "train"):
        block.train(mode == "train")
        x = normal(rng, sum(lengths), 3)
        clips = block(list(x.split(lengths)))
        found["the lengths"] = [len(clip) for clip in clips]
        y = torch.cat(list(clips))
        found[f"the output in {mode} mode"] = y
        found[f"the gradient in {mode} mode"] = gradient(y, x)
    found["the running mean"] = block.norm.running_mean
    return found


class StandInBlock(nn.Module):
    """It has the shapes of a TemporalBlock, so that the adapter's part needs no other."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width_in, width_out)

    def forward(self, clips: list[Tensor]) -> list[Tensor]:
        differences = [clip[:-4:2] - 0.5 * clip[5::2] for clip in clips]
        return [self.layer(difference).tanh() for difference in differences]


def stand_in_mlp(width_in: int, width_hidden: int, width_out: int) -> nn.Module:
    return nn.Linear(width_in, width_out)


@part(1, 7, "model.py::ModalityAdapter.forward")
def the_adapter(rng: Generator) -> Numbers:
    import model

    vars(model).update(TemporalBlock=StandInBlock, mlp=stand_in_mlp)
    lengths = [1, 8, *rng.integers(2, 30, size=3).tolist()]
    found: Numbers = {}
    for kind in ("joint", "separate"):
        adapter = randomised(model.ModalityAdapter([3, 2], 4, joint=kind == "joint"), rng)
        x = normal(rng, sum(lengths), 5)
        SE, mask = adapter(x, lengths)
        found["the shape"] = SE.shape
        found["the mask"] = mask

        steps = [math.ceil(T / 4) + 1 for T in lengths]
        real = torch.cat([clip[:count] for clip, count in zip(SE, steps, strict=True)])
        found[f"SE ({kind})"] = real
        found[f"its gradient ({kind})"] = gradient(real, x)
    return found


def stand_in_adapter(x: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    means = torch.stack([clip.mean(dim=0) for clip in x.split(lengths)])
    steps = torch.arange(1, 7)
    return means.unsqueeze(1) * steps.unsqueeze(1), steps <= torch.tensor(lengths).unsqueeze(1)


def stand_in_encoder(inputs_embeds: Tensor, attention_mask: Tensor) -> SimpleNamespace:
    seen = (inputs_embeds * attention_mask.unsqueeze(2)).sum(dim=1, keepdim=True)
    return SimpleNamespace(last_hidden_state=inputs_embeds + seen)


@part(2, 8, "model.py::MMSLT.encode")
def the_mapper_in_the_network(rng: Generator) -> Numbers:
    from model import MMSLT, Config

    lengths = [20, 1, 8, int(rng.integers(2, 17))]
    frames = normal(rng, sum(lengths), 4)
    D = normal(rng, sum(lengths), 2)
    visual_encoder = randomised(nn.Linear(4, 3), rng)
    mapper = randomised(nn.Linear(3, 2), rng)

    cases = {
        "with a mapper": (Config(), visual_encoder, mapper, D),
        "without a mapper": (Config(mapper=False), visual_encoder, None, D),
        "without descriptions": (Config(descriptions=False), visual_encoder, None, None),
        "without video": (Config(mapper=False, video=False), None, None, D),
    }
    found: Numbers = {}
    for name, (config, psi_vis, psi_dm, true_D) in cases.items():
        network: Any = SimpleNamespace(config=config, psi_vis=psi_vis, psi_dm=psi_dm)
        network.psi_ma = stand_in_adapter
        network.psi_enc = stand_in_encoder
        out = MMSLT.encode(network, frames, lengths, true_D)

        found["the mask"] = out.mask
        found[f"SE, {name}"] = out.SE
        found[f"M, {name}"] = out.M
        if psi_vis is not None:
            found[f"the gradient of M, {name}"] = gradient(out.M, frames)
        if psi_dm is not None:
            found["D̂"] = out.D_hat
    return found


@part(2, 8, "pretrain.py::description_loss")
def equation_2(rng: Generator) -> Numbers:
    from pretrain import description_loss

    lengths = [1, 12, *rng.integers(2, 9, size=2).tolist()]
    D_hat = normal(rng, sum(lengths), 6)
    loss = description_loss(D_hat, normal(rng, sum(lengths), 6).detach(), lengths)
    return {"the loss": loss, "its gradient": gradient(loss, D_hat)}


@part(2, 4, "pretrain.py::kl_distances")
def the_kl_variant(rng: Generator) -> Numbers:
    from pretrain import kl_distances

    D_hat = normal(rng, 9, 6)
    distances = kl_distances(D_hat, normal(rng, 9, 6).detach())
    return {"the distances": distances, "their gradient": gradient(distances, D_hat)}


@part(3, 10, "pretrain.py::alignment_loss")
def equation_5(rng: Generator) -> Numbers:
    from pretrain import alignment_loss

    B = int(rng.integers(4, 9))
    tau = torch.tensor(rng.uniform(0.2, 0.8), requires_grad=True)
    M_tilde = normal(rng, B, 6)
    loss = alignment_loss(M_tilde, normal(rng, B, 6), tau)
    return {
        "the loss": loss,
        "its gradient for M̃": gradient(loss, M_tilde),
        "its gradient for τ": gradient(loss, tau),
    }


@part(3, 4, "support/ranks.py::AllGather.forward")
def gathering_from_two_ranks(rng: Generator) -> Numbers:
    from support.ranks import AllGather

    rows = normal(rng, 2, 3, 4).detach()

    def work(rank: int) -> Numbers:
        return {"the rows": AllGather.forward(SimpleNamespace(), rows[rank].clone())}

    return on_two_ranks(work)


@part(3, 6, "support/ranks.py::AllGather.backward")
def the_gradient_of_gathering(rng: Generator) -> Numbers:
    from support.ranks import AllGather

    gradients = normal(rng, 2, 6, 4).detach()

    def work(rank: int) -> Numbers:
        return {"the gradient": AllGather.backward(SimpleNamespace(), gradients[rank].clone())}

    return on_two_ranks(work)


@part(4, 10, "course/lora.py::LoRA.forward")
def lora(rng: Generator) -> Numbers:
    """The student's layer and peft's get the same weights, so each difference must be zero."""
    from course.lora import LoRA

    alpha = int(rng.integers(4, 9))
    ours = randomised(LoRA(nn.Linear(6, 5), r=3, alpha=alpha, dropout=1.0), rng)
    config = LoraConfig(r=3, lora_alpha=alpha, lora_dropout=1.0, target_modules=["0"])
    [pefts] = inject_adapter_in_model(config, nn.Sequential(ours.W))
    pefts.lora_A.default.weight = ours.A.weight
    pefts.lora_B.default.weight = ours.B.weight

    x = normal(rng, 2, 4, 6)
    y = ours.eval()(x)
    pefts_y = pefts.eval()(x)
    A = ours.A.weight
    return {
        "the output, less peft's": y - pefts_y,
        "its gradient for A, less peft's": gradient(y, A) - gradient(pefts_y, A),
        "its gradient for x, less peft's": gradient(y, x) - gradient(pefts_y, x),
        "the output in training, less peft's": ours.train()(x) - pefts.train()(x),
    }


@part(4, 10, "finetune.py::translation_loss")
def equation_7(rng: Generator) -> Numbers:
    from finetune import translation_loss
    from support import ranks
    from support.language import IGNORE

    logits = normal(rng, 3, 5, 7)
    labels = torch.tensor(rng.integers(7, size=(3, 5)))
    labels[0, 2:] = IGNORE
    labels[2, 4:] = IGNORE
    smoothing = rng.uniform(0.1, 0.3)
    loss = translation_loss(logits, labels, smoothing)

    # As if another rank had six more tokens.
    ranks.SIZE = 2
    ranks.all_gather = lambda x: torch.cat([x, x + 6])
    return {
        "the loss": loss,
        "its gradient": gradient(loss, logits),
        "the loss beside another rank": translation_loss(logits, labels, smoothing),
    }


@part(5, 7, "evaluate.py::metrics")
def corpus_bleu(rng: Generator) -> Numbers:
    from evaluate import metrics

    sentences = 80
    found: Numbers = {}
    for case, (words, wanted) in {"too short": (900, 1100), "too long": (1100, 900)}.items():
        matching = rng.integers(50, 600, size=4)
        ngrams = words - sentences * np.arange(4)
        rouge_sum = rng.uniform(9, 60)
        total = np.array([*matching, *ngrams, words, wanted, rouge_sum, sentences])
        for name, value in metrics(total).items():
            found[f"{name}, when the output is {case}"] = value
    return found


@part(5, 6, "evaluate.py::rouge_l")
def rouge(rng: Generator) -> Numbers:
    from evaluate import rouge_l

    def sentence() -> list[str]:
        return rng.choice(list("abcde"), size=rng.integers(1, 12)).tolist()

    return {
        "the scores": [rouge_l(sentence(), sentence()) for _ in range(30)],
        "the score with no word in common": [rouge_l([], ["a"]), rouge_l(["a"], ["b"])],
    }


# The tolerance is four standard errors of the difference between two estimates of p.
@part(5, 7, "support/scoring/significance.py::p_values", tolerance=0.09)
def the_permutation_test(rng: Generator) -> Numbers:
    from support.scoring.significance import p_values

    names = "abcde"
    sentences = 40

    def stand_in_metrics(total: np.ndarray) -> dict[str, float]:
        return dict(zip(names, total / sentences, strict=True))

    # The five scores differ by these many standard deviations of a sentence's difference.
    effects = rng.permutation([0, 0.11, -0.11, 0.16, -0.8])
    noise = rng.normal(size=(sentences, 5))
    noise = (noise - noise.mean(axis=0)) / noise.std(axis=0)
    theirs = 10 * rng.normal(size=(sentences, 5))

    found = p_values(theirs + noise + effects, theirs, stand_in_metrics)
    return {"p": [found[name] for name in names]}
