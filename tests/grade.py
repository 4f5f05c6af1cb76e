"""The course's grader. Each part calls one function on random inputs, and compares the result with the real code's.

    python grade.py [--assignment 1]                     in a student's copy, on the public inputs
    python tests/grade.py COPY --results results.json    in the project, on new inputs, as JSON for Gradescope

This file is in the students' copy, so it holds inputs and stand-ins, and no solution.
"""

import argparse
import json
import multiprocessing
import os
import secrets
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
import numpy as np
import timm  # noqa: F401  (imported once, here, and not in each part's time)
import torch
import torch.distributed as dist
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DynamicCache, GenerationConfig  # noqa: F401

HERE = Path(__file__).resolve().parent
FORKS = multiprocessing.get_context("fork")
PARTS = []


class Part(NamedTuple):
    assignment: int
    points: int
    functions: list  # those that the student writes, as file::name
    check: object  # from a random generator, the numbers to compare, by name
    tolerance: float


def part(assignment, points, *functions, tolerance=1e-4):
    return lambda check: PARTS.append(Part(assignment, points, functions, check, tolerance))


def normal(rng, *shape):
    return torch.tensor(rng.normal(size=shape), dtype=torch.float32, requires_grad=True)


def randomised(module, rng):
    for weight in module.parameters():
        weight.data = normal(rng, *weight.shape).detach() / 2
    return module


def gradient(y, x):
    return torch.autograd.grad(y.sin().sum(), x, retain_graph=True)[0]


def on_two_ranks(work):
    """work(rank) in two processes, and both results."""
    from support import ranks

    folder = Path(tempfile.mkdtemp(dir=os.getcwd()))

    def one(rank):
        ranks.RANK, ranks.SIZE = rank, 2
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
        answer(lambda: work(rank), folder / str(rank))

    processes = [FORKS.Process(target=one, args=(rank,)) for rank in (0, 1)]
    for method in ("start", "join"):
        for process in processes:
            getattr(process, method)()
    results = [json.loads((folder / str(rank)).read_text()) for rank in (0, 1)]
    for error in (result for result in results if isinstance(result, str)):
        raise RuntimeError(error)
    return {f"{name} on rank {rank}": x for rank, result in enumerate(results) for name, x in result.items()}


@part(1, 3, "model.py::mlp")
def the_mlp(rng):
    from model import mlp

    net = randomised(mlp(*(widths := rng.permutation(7)[:3] + 3).tolist()), rng)
    return {"the output": net(normal(rng, 9, widths[0]))}


@part(1, 3, "model.py::average")
def average_pooling(rng):
    from model import average

    x, mask = normal(rng, 4, 7, 5), torch.arange(7) < torch.tensor([7, 1, *rng.integers(2, 7, 2)])[:, None]
    return {"the mean": (mean := average(x, mask)), "its gradient": gradient(mean, x)}


@part(1, 7, "model.py::TemporalBlock.forward")
def a_temporal_block(rng):
    from model import TemporalBlock

    block, lengths, found = randomised(TemporalBlock(3, 4), rng), [6, *(2 * rng.integers(4, 12, 3)).tolist()], {}
    for mode in ("eval", "train"):
        y, left = block.train(mode == "train")(x := normal(rng, sum(lengths), 3), lengths)
        found |= {"the lengths": left, f"the output in {mode} mode": y, f"the gradient in {mode} mode": gradient(y, x)}
    return found | {"the running mean": block.norm.running_mean}


@part(1, 7, "model.py::ModalityAdapter.forward")
def the_adapter(rng):
    import model

    class Block(torch.nn.Module):  # a stand-in with the right shapes, so that this part needs no other
        def __init__(self, width_in, width_out):
            super().__init__()
            self.layer = torch.nn.Linear(width_in, width_out)

        def forward(self, x, lengths):
            clips = [self.layer(clip[:-4:2] - 0.5 * clip[5::2]).tanh() for clip in x.split(list(lengths))]
            return torch.cat(clips), [len(clip) for clip in clips]

    model.TemporalBlock, model.mlp = Block, lambda width_in, _, width_out: torch.nn.Linear(width_in, width_out)
    lengths, found = [1, 8, *rng.integers(2, 30, 3).tolist()], {}
    for kind in ("joint", "separate"):
        adapter = randomised(model.ModalityAdapter([3, 2], 4, joint=kind == "joint"), rng)
        SE = adapter(x := normal(rng, sum(lengths), 5), lengths)
        real = torch.cat([clip[: -(-T // 4) + 1] for clip, T in zip(SE, lengths, strict=True)])
        found |= {"the shape": SE.shape, f"SE ({kind})": real, f"its gradient ({kind})": gradient(real, x)}
    return found


@part(2, 8, "model.py::MMSLT.encode")
def the_mapper_in_the_network(rng):
    from model import MMSLT

    def psi_enc(inputs_embeds, attention_mask):
        seen = attention_mask.flatten(1) == 0 if attention_mask.dim() == 4 else attention_mask.bool()
        return SimpleNamespace(last_hidden_state=inputs_embeds + (inputs_embeds * seen[..., None]).sum(1, True))

    def psi_ma(x, lengths):
        return torch.stack([clip.mean(0) for clip in x.split(lengths)])[:, None] * torch.arange(1, 7)[:, None]

    lengths, found = [20, 1, 8, int(rng.integers(2, 17))], {}
    V, D, mapper = normal(rng, sum(lengths), 3), normal(rng, sum(lengths), 2), randomised(torch.nn.Linear(3, 2), rng)
    cases = {"with a mapper": (mapper, V, D), "without": (None, V, D), "V alone": (None, V, None)}
    for name, (psi_dm, *inputs) in cases.items():
        out = MMSLT.encode(SimpleNamespace(psi_dm=psi_dm, psi_ma=psi_ma, psi_enc=psi_enc), lengths, *inputs)
        found |= {
            "the mask": out.mask,
            f"SE, {name}": out.SE,
            f"M, {name}": out.M,
            f"∂M/∂V, {name}": gradient(out.M, V),
        }
        found |= {"D̂": out.D_hat} if psi_dm else {}
    return found


def eq2(rng, kind):
    from pretrain import description_loss

    lengths = [1, 12, *rng.integers(2, 9, 2).tolist()]
    loss = description_loss(D_hat := normal(rng, sum(lengths), 6), normal(rng, sum(lengths), 6).detach(), lengths, kind)
    return {"the loss": loss, "its gradient": gradient(loss, D_hat)}


@part(2, 8, "pretrain.py::description_loss")
def equation_2(rng):
    return eq2(rng, "l2")


@part(2, 4, "pretrain.py::description_loss")
def the_kl_variant(rng):
    return eq2(rng, "kl")


@part(3, 10, "pretrain.py::alignment_loss")
def equation_5(rng):
    from pretrain import alignment_loss

    B, tau = rng.integers(4, 9), torch.tensor(rng.uniform(0.2, 0.8), requires_grad=True)
    loss = alignment_loss(M := normal(rng, B, 6), normal(rng, B, 6), tau)
    return {"the loss": loss, "its gradient for M̃": gradient(loss, M), "its gradient for τ": gradient(loss, tau)}


@part(3, 4, "support/ranks.py::AllGather.forward")
def gathering_from_two_ranks(rng):
    from support import ranks

    rows = normal(rng, 2, 3, 4).detach()
    return on_two_ranks(lambda rank: {"the rows": ranks.AllGather.forward(SimpleNamespace(), rows[rank].clone())})


@part(3, 6, "support/ranks.py::AllGather.backward")
def the_gradient_of_gathering(rng):
    from support import ranks

    grads = normal(rng, 2, 6, 4).detach()
    return on_two_ranks(lambda rank: {"the gradient": ranks.AllGather.backward(SimpleNamespace(), grads[rank].clone())})


@part(4, 10, "model.py::LoRA.forward")
def lora(rng):
    from model import LoRA

    layer = randomised(LoRA(torch.nn.Linear(6, 5), r=3, alpha=rng.uniform(4, 9), dropout=1.0), rng)
    y = layer.eval()(x := normal(rng, 2, 4, 6))
    found = {"the output": y, "its gradient for A": gradient(y, layer.lora_A.default.weight), "for x": gradient(y, x)}
    return found | {"the output in training, with a dropout of 1": layer.train()(x)}


@part(4, 10, "finetune.py::translation_loss")
def equation_7(rng):
    from finetune import translation_loss
    from support import ranks

    logits, labels, smoothing = normal(rng, 3, 5, 7), torch.tensor(rng.integers(7, size=(3, 5))), rng.uniform(0.1, 0.3)
    labels[0, 2:] = labels[2, 4:] = -100
    ranks.all_gather = lambda x: x
    loss = translation_loss(logits, labels, smoothing)
    ranks.SIZE, ranks.all_gather = 2, lambda x: torch.cat([x, x + 6])  # as if another rank had six more tokens
    found = {"the loss": loss, "its gradient": gradient(loss, logits)}
    return found | {"the loss beside another rank": translation_loss(logits, labels, smoothing)}


@part(5, 7, "evaluate.py::metrics")
def corpus_bleu(rng):
    from evaluate import metrics

    found = {}
    for name, (words, wanted) in {"too short": (900, 1100), "too long": (1100, 900)}.items():
        ngrams = words - 80 * np.arange(4)
        scores = metrics(np.array([*rng.integers(50, 600, 4), *ngrams, words, wanted, rng.uniform(9, 60), 80]))
        found |= {f"{key}, when the output is {name}": value for key, value in scores.items()}
    return found


@part(5, 6, "evaluate.py::rouge_l")
def rouge(rng):
    from evaluate import rouge_l

    pairs = [[rng.choice(list("abcde"), rng.integers(1, 12)).tolist() for _ in "hr"] for _ in range(30)]
    empty = [rouge_l([], ["a"]), rouge_l(["a"], ["b"])]
    return {"the scores": [rouge_l(*pair) for pair in pairs], "the score with no word in common": empty}


@part(5, 7, "evaluate.py::compare", tolerance=0.09)  # four standard errors of the difference of two estimates of p
def the_permutation_test(rng):
    import evaluate

    evaluate.metrics = lambda total: dict(zip(evaluate.METRICS, (total[:5] / total[5]).tolist(), strict=True))
    theirs, gaps = 10 * rng.normal(size=(40, 5)), rng.normal(size=(40, 5))
    ours = theirs + (gaps - gaps.mean(0)) / gaps.std(0) + rng.permutation([0, 0.11, -0.11, 0.16, -0.8])
    found = evaluate.compare(*(np.column_stack([counts, np.ones(40)]) for counts in (ours, theirs)))
    return {key: [found[name][key] for name in evaluate.METRICS] for key in ("other", "difference", "interval", "p")}


def answer(work, file):
    """Write the numbers that `work` returns, or the error that it raises."""
    try:
        found = {name: np.array(x.tolist() if torch.is_tensor(x) else x, float).tolist() for name, x in work().items()}
    except Exception as error:
        found = f"{type(error).__name__}: {error}"[:300]
    file.write_text(json.dumps(found))


def run(folder, part, seed, seconds):
    """A part's numbers from the code in `folder`, or why there are none. It runs in a process of its own."""

    def child():
        os.setsid()
        os.chdir(scratch)
        os.dup2(2, 1)  # what the student prints is no part of the result
        sys.path[0], sys.dont_write_bytecode = str(folder), True
        torch.set_num_threads(1)
        answer(lambda: part.check(np.random.default_rng([seed, PARTS.index(part)])), file)

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "answer.json")
        (process := FORKS.Process(target=child)).start()
        process.join(seconds)
        problem = f"it took over {seconds:g} seconds" if process.is_alive() else "it ended without an answer"
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        with suppress(OSError, ValueError):
            return json.loads(file.read_text())
        return problem


def answers(folder, parts, seed, seconds=60):
    return {part.check.__name__: run(folder, part, seed, seconds) for part in parts}


def mistake(found, expected, tolerance):
    """The first thing that differs, or nothing."""
    if isinstance(found, str):
        return found
    for name, right in expected.items():
        if name not in found or np.shape(found[name]) != np.shape(right):
            return f"{name}: expected the shape {np.shape(right)}, not {np.shape(found.get(name))}"
        if not np.allclose(found[name], right, rtol=1e-3, atol=tolerance):
            return f"{name}: off by up to {np.abs(np.subtract(found[name], right)).max():.3g}"
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    public = HERE / "expected.json"  # in a student's copy
    parser.add_argument("copy", type=Path, **{"nargs": "?", "default": HERE} if public.exists() else {})
    parser.add_argument("--assignment", type=int, choices=range(1, 6), help="grade only this one")
    parser.add_argument("--seconds", type=float, default=30, help="the time limit of each part")
    parser.add_argument("--seed", type=int, default=1 + secrets.randbelow(10**9), help="to repeat a grading")
    parser.add_argument("--results", type=Path, help="write Gradescope's JSON to this file")
    args = parser.parse_args()
    if not (args.copy / "model.py").is_file():
        sys.exit(f"error: {args.copy} has no model.py; name the folder of a student's copy.")
    parts, seed = (
        [part for part in PARTS if args.assignment in (None, part.assignment)],
        args.seed * (not public.exists()),
    )
    found, tests = answers(args.copy.resolve(), parts, seed, args.seconds), []
    # Only now, so that the right answers were never in a process that ran the student's code.
    expected = json.loads(public.read_text()) if public.exists() else answers(HERE.parent, parts, seed)
    for part in parts:
        if isinstance(right := expected[name := part.check.__name__], str):
            sys.exit(f"error: the real code fails {name} ({right}), so nothing was graded.")
        wrong, title = mistake(found[name], right, part.tolerance), f"{part.assignment}. {name.replace('_', ' ')}"
        tests.append({"name": title, "score": 0 if wrong else part.points, "max_score": part.points, "output": wrong})
        print(f"{tests[-1]['score']:3} / {part.points:<3}{title:33}{wrong}".rstrip())
    total = sum(test["score"] for test in tests)
    print(f"{total:3} / {sum(part.points for part in parts)}")
    if args.results:
        results = {"score": total, "tests": tests, "test_output_format": "text", "extra_data": {"seed": seed}}
        args.results.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
