"""Time this project beside the authors' recipe, at full model size with random weights.

    python benchmarks/run.py [--json] [--only pretrain,evaluate] [--rounds 2] [--seed 0]

It needs no network or data, and uses a GPU if there is one. docs/performance.md has the method.
"""

import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import synthetic
from support import cli, ranks
from support.console import say
from support.errors import UserError
from support.options import Flags, require_not_negative, require_positive
from support.speed.linear import replace_linears

ROOT = Path(__file__).resolve().parent.parent
GPU = torch.cuda.is_available()
FRAMES = {"train": 827_354, "dev": 55_775, "test": 64_627}  # in PHOENIX14T
EPOCHS = {"pretrain": 80, "finetune": 200}
ON_REQUEST = ("pretrain_long", "finetune_long")  # rows that run only if --only names them
BASELINES: dict[tuple[Path, str, int], dict[str, Any]] = {}  # by folder, row and round
COLUMNS = {  # of the printed table: each figure's title and format
    "baseline": ("Their frames/s", "{:,.5g}"),
    "ours": ("Ours", "{:,.5g}"),
    "ratio": ("Ratio", "{:.2f}x"),
    "spread": ("Spread", "{0[0]:.2f} to {0[1]:.2f}"),
    "baseline_peak_gb": ("Their peak GB", "{:.1f}"),
    "peak_gb": ("Ours", "{:.1f}"),
    "floor_share": ("Arithmetic", "{:.0%}"),
}


class Workload(NamedTuple):
    lengths: list[int]  # of the clips
    shape: tuple[int, int] = (260, 210)  # of a frame. The defaults are PHOENIX14T's.
    kind: str = "png"


@dataclass(frozen=True)
class Options(Flags):
    only: str | None = None
    """The rows to run, separated by commas."""
    rounds: int = 2
    """How often the two sides take turns."""
    seed: int = 0
    """Decides the lengths of the clips."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """That of our side's training."""
    json: bool = False
    """Print the results as JSON."""
    tiny: bool = False
    """Toy sizes, to check that the benchmark runs. Its figures mean nothing."""

    def check(self) -> None:
        super().check()
        require_positive(self, "rounds")
        require_not_negative(self, "seed")


def workloads(tiny: bool, seed: int = 0) -> dict[str, Workload]:
    """The clips of each row."""
    rng = np.random.default_rng(seed)
    steps = 32 if GPU and not tiny else 1  # of training

    def draw(count: int, shorter_by: int = 1) -> list[int]:
        """In groups of four, so that each of the baseline's halves is a fair sample too."""
        drawn = []
        for _ in range(count // 4):
            drawn += synthetic.lengths(4, rng)
        if tiny:
            shorter_by = 32
        if shorter_by == 1:
            return drawn
        return [T // shorter_by + 1 for T in drawn]

    longest = [15 if tiny else 475]
    one = [4 if tiny else 100]
    rows = {
        "load": Workload(draw(8)),  # eight clips: each combination of the three augmentations
        "load_jpeg": Workload(draw(8, 2), (512, 512), "jpg"),
        "load_mp4": Workload(draw(8, 4), (720, 1280), "mp4"),
        "pretrain": Workload(draw(16 * steps)),
        "finetune": Workload(draw(8 * steps)),
        "evaluate": Workload(draw(64 if GPU else 8)),
        "translate": Workload(one),
        "translate_small_vocab": Workload(one),
        "describe": Workload(draw(4, 1 if GPU else 8)),
        "pretrain_16gb": Workload(longest + draw(16)[1:]),
        "finetune_16gb": Workload(longest + draw(8)[1:]),
    }
    rows["pretrain_features"] = rows["pretrain"]
    rows["finetune_features"] = rows["finetune"]
    if GPU or tiny:
        rows["busy"] = rows["pretrain"]
    return rows | {
        "pretrain_long": Workload(draw(20 * 16)),
        "finetune_long": Workload(draw(20 * 8)),
    }


def flops(key: str, lengths: list[int]) -> float:
    """The multiplications and additions that a row cannot do without, at full size."""
    frames = sum(lengths)
    steps = sum((T + 3) // 4 + 1 for T in lengths)
    tokens = 21 * len(lengths)

    resnet = 0 if key.endswith("features") else 3.63e9 * frames
    visual = resnet + 2 * (1.3e6 + 6.6e6 + 5.2e6 / 2) * frames  # the mapper and the convolutions
    encoder = 2 * 151e6 * steps
    cross = 2 * 25e6 * steps
    vocabulary = 2200 if "small" in key else 250_054
    decoder = 2 * (176e6 + 1024 * vocabulary) * tokens

    # The backward pass is twice the forward where weights are trained, and once where frozen.
    if key.startswith("pretrain"):
        return 3 * visual + 2 * encoder
    if key.startswith("finetune"):
        return 3 * visual + 2 * (encoder + cross + decoder)
    if key.startswith(("evaluate", "translate")):
        return visual + encoder + cross + 8 * decoder
    return 0


@functools.cache
def peak_rate(dtype: torch.dtype) -> float:
    """FLOP a second in a large matrix product."""
    n = 8192 if GPU else 2048
    x = torch.randn(n, n, dtype=dtype, device=ranks.device())
    product = torch.nn.Sequential(torch.nn.Linear(n, n)).to(x).requires_grad_(False)
    replace_linears(product)

    times = []
    for _ in range(8):
        started = time.perf_counter()
        product(x)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * n**3 / min(times)


def measure(folder: Path, key: str, side: str, share: int = 0, shares: int = 1) -> dict[str, Any]:
    """`side` is "baseline", "ours", or a trick of switches.py for ours without it."""
    arguments = [str(folder), key, side, str(share), str(shares)]
    line = [sys.executable, "-m", "benchmarks.measure", *arguments]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, env=offline)
    if done.returncode:
        say(done.stderr)
        raise UserError(f"{key} ({side}) failed with exit code {done.returncode}.")
    return json.loads(done.stdout.splitlines()[-1])


def rate(rounds: list[dict]) -> float:
    """Frames a second, over all these rounds."""
    frames = sum(found["frames"] for found in rounds)
    seconds = sum(found["seconds"] for found in rounds)
    return frames / seconds


def compare(ours: list[dict], theirs: list[dict]) -> dict[str, Any]:
    """Each side's frames a second, their ratio, and the lowest and highest ratio of a round."""
    ratios = [rate([a]) / rate([b]) for a, b in zip(ours, theirs, strict=True)]
    return {
        "ours": rate(ours),
        "baseline": rate(theirs),
        "ratio": rate(ours) / rate(theirs),
        "spread": [min(ratios), max(ratios)],
    }


def whole_epoch(found: dict) -> dict[str, float]:
    """From one round's steps, dev pass and save, an epoch of PHOENIX14T."""
    steps = FRAMES["train"] * found["seconds"] / found["frames"]
    dev_pass = FRAMES["dev"] * found["dev_seconds"] / found["dev_frames"]
    return {"frames": FRAMES["train"], "seconds": steps + dev_pass + found["save_seconds"]}


def rows_for(
    folder: Path, key: str, lengths: list[int], rates: dict[str, float], rounds: int
) -> dict[str, dict]:
    if key == "busy" or key.endswith(("16gb", "long")):
        found = measure(folder, key, "ours")
        return {key: found | {"ours": found["frames"] / found["seconds"]}}

    # The recipe has no features. It trains on the frames, and is timed once for both rows.
    their_key = key.removesuffix("_features")
    shares = 2 if their_key in ("pretrain", "finetune", "evaluate", "describe") else 1

    # The sides take turns to go first. To save time, a slow baseline does half the clips a round.
    ours = []
    theirs = []
    for n in range(rounds):
        for side in ("baseline", "ours") if n % 2 == 0 else ("ours", "baseline"):
            if side == "ours":
                ours.append(measure(folder, key, side))
                continue
            if (folder, their_key, n) not in BASELINES:
                BASELINES[folder, their_key, n] = measure(folder, key, side, n % shares, shares)
            theirs.append(BASELINES[folder, their_key, n])

    found = compare(ours, theirs)
    found["seconds"] = sum(lengths) / found["ours"]
    found["peak_gb"] = max(x["peak_gb"] for x in ours)
    found["baseline_peak_gb"] = max(x["peak_gb"] for x in theirs)
    if key == "evaluate":
        tokens = [ids for x in theirs[:shares] for ids in x["tokens"]]
        found["same_tokens"] = ours[0]["tokens"][: len(tokens)] == tokens

    work = ours[0].get("flops") or flops(key, lengths)
    if work:
        is_mixed = their_key in EPOCHS or (key == "describe" and GPU)
        least_seconds = work / rates["mixed" if is_mixed else "float32"]
        found["floor_share"] = least_seconds / found["seconds"]

    rows = {key: found}
    if their_key in EPOCHS:
        our_epochs = [whole_epoch(x) for x in ours]
        their_epochs = [whole_epoch(x) for x in theirs]
        rows[f"{key}_epoch"] = compare(our_epochs, their_epochs)
    return rows


def projected_hours(rows: dict[str, dict]) -> dict[str, dict[str, float]]:
    """Each stage of the paper's PHOENIX14T run. A CPU describes with too small an MLLM to tell."""
    work = {"describe": sum(FRAMES.values())} if GPU else {}
    for stage, epochs in EPOCHS.items():
        work[f"{stage}_epoch"] = epochs * FRAMES["train"]
        work[f"{stage}_features_epoch"] = epochs * FRAMES["train"]
    work["evaluate"] = FRAMES["test"]

    hours = {}
    for key, frames in work.items():
        if key in rows:
            stage = key.removesuffix("_epoch")
            hours[stage] = {side: frames / rows[key][side] / 3600 for side in ("baseline", "ours")}
    return hours


def table(rows: dict[str, dict], device: str) -> str:
    titles = [title for title, _ in COLUMNS.values()]
    lines = ["| Key | Device | " + " | ".join(titles) + " |"]
    lines.append("|---|---" + "|--:" * len(COLUMNS) + "|")
    for key, found in rows.items():
        cells = [f"`{key}`", device]
        for name, (_, style) in COLUMNS.items():
            cells.append(style.format(found[name]) if name in found else "")
        lines.append("| " + " | ".join(cells) + " |")

    lines.append("")
    if "translate" in rows:
        lines.append(f"One clip is translated in {1000 * rows['translate']['seconds']:,.0f} ms.")
    if "evaluate" in rows:
        are_same = rows["evaluate"]["same_tokens"]
        lines.append(f"evaluate gave the same tokens as the recipe: {are_same}")
    if "busy" in rows:
        lines.append(f"The loader keeps the device {rows['busy']['busy']:.0%} busy.")
    for stage, hours in projected_hours(rows).items():
        both = f"{hours['ours']:,.1f} hours, and theirs {hours['baseline']:,.1f}"
        lines.append(f"Projected for PHOENIX14T, {stage}: {both}")
    return "\n".join(lines)


def write_inputs(folder: Path, keys: list[str], args: Options) -> dict[str, list[int]]:
    """The language model, and each row's data set. Returns the lengths of each row's clips."""
    work = workloads(args.tiny, args.seed)
    unknown = set(keys) - set(work)
    if unknown:
        raise UserError(f"there is no row {min(unknown)}; the rows are {', '.join(work)}.")

    plan = {"image_size": 224, "mllm": "7B" if GPU else "small", "precision": args.precision}
    sizes = synthetic.MBART_LARGE
    if args.tiny:
        plan |= {"image_size": 32, "mllm": "tiny"}
        sizes = {"d_model": 32, "layers": 1, "attention_heads": 2, "ffn_dim": 32, "vocab": 2400}
    (folder / "plan.json").write_text(json.dumps(plan))

    if not all(key.startswith(("load", "describe")) for key in keys):
        # In a process of its own, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(synthetic.write_mbart, folder / "lm", sizes).result()

    made: dict[tuple, Path] = {}
    for key in keys:
        lengths, shape, kind = work[key]
        dev = [2, 3]
        if key.removesuffix("_features") in EPOCHS and not args.tiny:
            dev = synthetic.lengths(32 if GPU else 2, np.random.default_rng(args.seed))
        splits = {"train": lengths, "dev": dev}
        synthetic.write_dataset(folder / key, splits, shape, kind, made)
    return {key: work[key].lengths for key in keys}


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    keys = [key for key in workloads(args.tiny) if key not in ON_REQUEST]
    if args.only:
        keys = args.only.split(",")

    dtype = ranks.autocast_type(args.precision)
    rates = {"float32": peak_rate(torch.float32), "mixed": peak_rate(dtype)}
    kind = torch.cuda.get_device_name() if GPU else torch.backends.cpu.get_cpu_capability()
    device = f"{kind}, {str(dtype).removeprefix('torch.')}"
    speeds = f"{rates['mixed'] / 1e9:.0f} GFLOP/s ({rates['float32'] / 1e9:.0f} in float32)"
    threads = f"{torch.get_num_threads()} threads"
    machine = f"{device}, {platform.machine()}, {threads}, {speeds}, torch {torch.__version__}"

    rows: dict[str, dict] = {}
    with tempfile.TemporaryDirectory() as name:
        for key, lengths in write_inputs(Path(name), keys, args).items():
            found = rows_for(Path(name), key, lengths, rates, args.rounds)
            say(json.dumps(found))
            rows |= found

    if args.json:
        print(json.dumps({"machine": machine, "hours": projected_hours(rows)} | rows))
    else:
        print(f"{machine}\n\n{table(rows, device)}")


if __name__ == "__main__":
    main()
