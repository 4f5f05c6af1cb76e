"""The parts that the grader gives points for. Each calls one function on random inputs.

This file is in the students' copy, so it holds inputs, and no solution. A part
imports the code that it checks only when it runs, because that may be any student's.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from grade_processes import NoAnswer, Numbers, on_two_ranks
from numpy.random import Generator
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import MBartConfig, MBartForConditionalGeneration

Check = Callable[[Generator], Numbers]


@dataclass(frozen=True)
class Part:
    assignment: int
    points: int
    file: str
    function: str  # the one that the student writes
    check: Check
    tolerance: float
    builds_on: tuple["Part", ...]  # the parts whose functions this one runs too

    @property
    def name(self) -> str:
        return self.check.__name__


PARTS: list[Part] = []


def part(
    assignment: int,
    points: int,
    where: str,
    builds_on: Sequence[Part] = (),
    tolerance: float = 1e-4,
) -> Callable[[Check], Part]:
    """Make a Part of a check. `where` is file::function."""

    def register(check: Check) -> Part:
        file, function = where.split("::")
        PARTS.append(Part(assignment, points, file, function, check, tolerance, tuple(builds_on)))
        return PARTS[-1]

    return register


def require(holds: object, rule: str) -> None:
    if not holds:
        raise NoAnswer(rule)


def normal(rng: Generator, *shape: int) -> Tensor:
    return torch.tensor(rng.normal(size=shape), dtype=torch.float32, requires_grad=True)


def randomised(module: Any, rng: Generator) -> Any:
    for weight in module.parameters():
        weight.data = normal(rng, *weight.shape).detach() / 2
    return module


def gradient(y: Tensor, x: Tensor) -> Tensor:
    """That of an arbitrary function of y. It is zero if y is cut off from x."""
    if not y.requires_grad:
        return torch.zeros_like(x)
    [found] = torch.autograd.grad(y.sin().sum(), x, retain_graph=True, materialize_grads=True)
    return found


@part(1, 3, "model.py::mlp")
def the_mlp(rng: Generator) -> Numbers:
    from model import mlp

    width_in, width_hidden, width_out = rng.choice(range(3, 10), size=3, replace=False).tolist()
    network = randomised(mlp(width_in, width_hidden, width_out), rng)
    require(isinstance(network, nn.Sequential), "it must be an nn.Sequential")
    return {"the output": network(normal(rng, 9, width_in))}


@part(1, 3, "model.py::average")
def average_pooling(rng: Generator) -> Numbers:
    from model import average

    x = normal(rng, 4, 7, 5)
    lengths = torch.tensor([7, 1, *rng.integers(2, 7, size=2)])
    mask = torch.arange(7) < lengths.unsqueeze(1)
    mean = average(x, mask)
    large = (1e5 * x.abs()).bfloat16()
    return {
        "the mean": mean,
        "its gradient": gradient(mean, x),
        "the mean of a bfloat16 x, which needs float32": average(large, mask),
    }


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


def own_steps(x: Tensor, lengths: list[int]) -> Tensor:
    """(B, T', C') -> the clips end to end. What stands in the padding does not matter."""
    clips = []
    for clip, T in zip(x, lengths, strict=True):
        steps = math.ceil(T / 4) + 1
        clips.append(clip[:steps])
    return torch.cat(clips)


@part(1, 7, "model.py::ModalityAdapter.forward", builds_on=[the_mlp, a_temporal_block])
def the_adapter(rng: Generator) -> Numbers:
    from model import ModalityAdapter

    lengths = [1, 8, *rng.integers(2, 30, size=3).tolist()]
    found: Numbers = {}
    for kind in ("joint", "separate"):
        adapter = randomised(ModalityAdapter([3, 2], 12, joint=kind == "joint"), rng)
        x = normal(rng, sum(lengths), 5)
        SE, mask = adapter(x, lengths)
        require(mask.dtype == torch.bool, "the mask must be boolean")
        found["the shape"] = SE.shape
        found["the mask"] = mask
        found[f"SE ({kind})"] = own_steps(SE, lengths)
        found[f"its gradient ({kind})"] = gradient(own_steps(SE, lengths), x)
    return found


def small_network(rng: Generator, **ablation: Any) -> Any:
    """The real MMSLT, with an mBART of one layer, and a linear image model for 2 x 2 pixels."""
    from model import MMSLT, Config

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sides = {f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes}
    lm = MBartForConditionalGeneration(MBartConfig(vocab_size=4, d_model=12, dropout=0.0, **sides))
    config = Config(feature_width=3, description_width=2, lora="none", **ablation)
    network = MMSLT(config, lm)
    if network.psi_vis is not None:
        network.psi_vis.backbone = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))

    for psi in (network.psi_vis, network.psi_dm, network.psi_ma):
        if psi is not None:
            randomised(psi, rng)
    # By name, because another release of transformers may list them in another order.
    for _, weight in sorted(network.psi_enc.named_parameters()):
        weight.data = normal(rng, *weight.shape).detach() / 4
    return network


@part(2, 8, "model.py::MMSLT.encode", builds_on=[the_mlp, a_temporal_block, the_adapter])
def the_mapper_in_the_network(rng: Generator) -> Numbers:
    lengths = [20, 1, 8, int(rng.integers(2, 17))]
    pixels = rng.integers(256, size=(sum(lengths), 3, 2, 2))
    frames = torch.tensor(pixels, dtype=torch.uint8)
    D = normal(rng, sum(lengths), 2).detach()

    cases: dict[str, dict[str, bool]] = {
        "with a mapper": {},
        "without a mapper": {"mapper": False},
        "without descriptions": {"descriptions": False},
        "without video": {"mapper": False, "video": False},
    }
    found: Numbers = {}
    for case, ablation in cases.items():
        network = small_network(rng, **ablation)
        out = network(frames, lengths, D)
        results = {"SE": own_steps(out.SE, lengths), "M": own_steps(out.M, lengths)}
        if network.psi_dm is None:
            require(out.D_hat is None, f"{case}, D_hat must be None")
        else:
            results["D̂"] = out.D_hat
            results["M in translation"] = own_steps(network(frames, lengths, None).M, lengths)

        found["the mask"] = out.mask
        for name, result in results.items():
            found[f"{name}, {case}"] = result
            for symbol, psi in (("ψ_vis", network.psi_vis), ("ψ_dm", network.psi_dm)):
                if psi is not None:
                    weight = next(psi.parameters())
                    found[f"the gradient of {name} for {symbol}, {case}"] = gradient(result, weight)
    return found


@part(2, 4, "pretrain.py::kl_distances")
def the_kl_variant(rng: Generator) -> Numbers:
    from pretrain import kl_distances

    D_hat = normal(rng, 9, 6)
    D = normal(rng, 9, 6).detach()
    distances = kl_distances(D_hat, D)
    return {
        "the distances": distances,
        "their gradient": gradient(distances, D_hat),
        "the distances of large features": kl_distances(10 * D_hat, 10 * D),
    }


@part(2, 8, "pretrain.py::description_loss", builds_on=[the_kl_variant])
def equation_2(rng: Generator) -> Numbers:
    from pretrain import description_loss

    lengths = [1, 12, *rng.integers(2, 9, size=2).tolist()]
    D_hat = normal(rng, sum(lengths), 6)
    D = normal(rng, sum(lengths), 6).detach()
    loss = description_loss(D_hat, D, lengths)
    return {
        "the loss": loss,
        "its gradient": gradient(loss, D_hat),
        'the loss with kind="kl"': description_loss(D_hat, D, lengths, "kl"),
    }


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
        return {
            "the rows": AllGather.apply(rows[rank].clone()),
            "the rows of an x with one axis": AllGather.apply(rows[rank, 0].clone()),
        }

    return on_two_ranks(work)


@part(3, 6, "support/ranks.py::AllGather.backward")
def the_gradient_of_gathering(rng: Generator) -> Numbers:
    from support.ranks import AllGather

    x = normal(rng, 3, 4)
    gradients = normal(rng, 2, 6, 4).detach()

    class OnlyBackward(AllGather):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            """The student's is run for what it keeps in `ctx`. It need not be right."""
            with suppress(Exception):
                AllGather.forward(ctx, x)
            return x.repeat(2, 1)

    def work(rank: int) -> Numbers:
        grad = gradients[rank].clone()
        OnlyBackward.apply(x).backward(grad)
        require(torch.equal(grad, gradients[rank]), "it must leave `grad` unchanged")
        return {"the gradient": x.grad}

    return on_two_ranks(work)


@part(4, 10, "course/lora.py::LoRA.forward")
def lora(rng: Generator) -> Numbers:
    """The student's layer and peft's get the same weights, so each difference must be zero."""
    from course.lora import LoRA

    alpha = int(rng.integers(5, 9))
    dropout = rng.uniform(0.2, 0.3)
    ours = randomised(LoRA(nn.Linear(3, 5), r=4, alpha=alpha, dropout=dropout), rng)
    config = LoraConfig(r=4, lora_alpha=alpha, lora_dropout=dropout, target_modules=["0"])
    [pefts] = inject_adapter_in_model(config, nn.Sequential(ours.W))
    pefts.lora_A.default.weight = ours.A.weight
    pefts.lora_B.default.weight = ours.B.weight

    x = normal(rng, 2, 4, 3)
    y = ours.eval()(x)
    pefts_y = pefts.eval()(x)
    require(torch.allclose(y, pefts_y, atol=1e-4), "in eval mode, its output is not peft's")
    found: Numbers = {}
    for name, z in {"x": x, "A": ours.A.weight, "B": ours.B.weight}.items():
        found[f"its gradient for {name}, less peft's"] = gradient(y, z) - gradient(pefts_y, z)

    # Dropout is random, so one x is repeated. Its three numbers can be dropped in eight ways. Both
    # layers must give the same eight outputs, each about as often.
    torch.manual_seed(0)
    repeated = torch.tensor([1.0, -2.0, 1.5]).repeat(5000, 1)
    y = ours.train()(repeated)
    pefts_y = pefts.train()(repeated)
    for output in pefts_y.detach().unique(dim=0):
        our_share = ((y - output).norm(dim=1) < 1e-3).float().mean()
        pefts_share = ((pefts_y - output).norm(dim=1) < 1e-3).float().mean()
        is_alike = our_share > 0 and abs(our_share - pefts_share) < 0.05
        require(is_alike, "in training, its outputs are not those that peft's dropout gives")
    require(gradient(y, ours.A.weight).any(), "in training, A must get a gradient")
    return found


@part(4, 10, "finetune.py::translation_loss", builds_on=[gathering_from_two_ranks])
def equation_7(rng: Generator) -> Numbers:
    logits = normal(rng, 3, 5, 7)
    tokens = torch.tensor(rng.integers(7, size=(3, 5)))
    smoothing = rng.uniform(0.1, 0.3)

    def work(rank: int) -> Numbers:
        from finetune import translation_loss
        from support.language import IGNORE

        labels = tokens.clone()
        labels[0, 2:] = IGNORE
        labels[2, 1 + 3 * rank :] = IGNORE  # so that the ranks have unequal numbers of tokens
        loss = translation_loss(logits, labels, smoothing)
        return {"the loss": loss, "its gradient": gradient(loss, logits)}

    on_two = on_two_ranks(work)  # first, so that each rank imports finetune.py for itself
    return work(0) | on_two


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
    from support.scoring.significance import SAMPLES, p_values

    names = "abcde"
    sentences = 40

    def means(total: np.ndarray) -> dict[str, float]:
        return dict(zip(names, total / sentences, strict=True))

    # These two cases leave nothing to chance.
    counts = rng.integers(100, size=(sentences, 5)).astype(float)
    p = p_values(counts, counts.copy(), means)["a"]
    require(math.isclose(p, 1), f"two equal systems must get a p of 1, not {p:.4g}")
    p = p_values(counts + 1, counts, means)["a"]
    least = 1 / (1 + SAMPLES)
    require(math.isclose(p, least), f"if no trial differs as much, p is {least:.4g}, not {p:.4g}")

    # The five scores differ by these many standard deviations of a sentence's difference.
    effects = rng.permutation([0.03, 0.11, -0.11, 0.16, -0.8])
    noise = rng.normal(size=(sentences, 5))
    noise = (noise - noise.mean(axis=0)) / noise.std(axis=0)
    found = p_values(counts + noise + effects, counts, means)
    return {"p": [found[name] for name in names]}
