"""Time this project beside the authors' recipe, at full model size with random weights. It needs no network or data.

    python benchmarks/run.py [--json] [--only pretrain,evaluate]

It uses a GPU if there is one. docs/performance.md has the method and the current table.
"""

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
from typing import Annotated, Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
from benchmarks import synthetic  # noqa: E402
from support import hub, ranks  # noqa: E402, F401  (hub quiets transformers)
from support.cli import Flags, UserError, command, say  # noqa: E402
from support.inference import Linear  # noqa: E402

GPU = torch.cuda.is_available()


@dataclass
class Options(Flags):
    only: Annotated[str | None, "the rows to run, separated by commas"] = None
    json: Annotated[bool, "print the results as JSON"] = False
    tiny: Annotated[bool, "toy sizes, to check that the benchmark runs; its figures mean nothing"] = False


def workloads(tiny: bool) -> dict[str, tuple]:
    """Each row's clip lengths, and its frames' shape and format if they are not PHOENIX14T's."""
    T = [length // 32 + 1 for length in synthetic.LENGTHS] if tiny else synthetic.LENGTHS
    many = 12 if GPU and not tiny else 1
    longest, one = ([15], [4]) if tiny else ([475], [100])
    rows = {
        "load": (T[:8],),  # eight clips: each combination of the three augmentations
        "load_jpeg": ([t // 2 + 1 for t in T[:8]], (512, 512), "jpg"),
        "load_mp4": ([t // 4 + 1 for t in T[:8]], (720, 1280), "mp4"),
        "pretrain": (T * many,),
        "finetune": (T * max(1, many // 2),),
        "evaluate": (T * (4 if GPU else 1),),
        "translate": (one,),
        "translate_small_vocab": (one,),
        "describe": ([T[0], T[4], T[2]] if GPU else T[:1],),
        "pretrain_16gb": (longest + T[1:],),
        "finetune_16gb": (longest + T[1:8],),
    }
    return rows | ({"busy": (T * 2 * many,)} if GPU or tiny else {})


def flops(key: str, lengths: list[int]) -> float:
    """The multiplications and additions that a row cannot do without, at full size."""
    frames, steps, tokens = sum(lengths), sum((T + 3) // 4 + 1 for T in lengths), 21 * len(lengths)
    visual = 3.63e9 * frames + 2 * (1.3e6 + 6.6e6 + 5.2e6 / 2) * frames  # ResNet18, the mapper and the convolutions
    encoder, cross = 2 * 151e6 * steps, 2 * 25e6 * steps
    decoder = 2 * (176e6 + 1024 * (2200 if "small" in key else 250_054)) * tokens
    if key == "pretrain":  # backward is twice forward where weights are trained, and once where they are frozen
        return 3 * visual + 2 * encoder
    if key == "finetune":
        return 3 * visual + 2 * (encoder + cross + decoder)
    return visual + encoder + cross + 8 * decoder if key.startswith(("evaluate", "translate")) else 0.0


def peak_rate(dtype: torch.dtype) -> float:
    """FLOP a second in a large matrix product."""
    n, times = 8192 if GPU else 2048, []
    x = torch.randn(n, n, dtype=dtype, device=ranks.device())
    for _ in range(8):
        started = time.perf_counter()
        Linear(x, x[0])(x)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * n**3 / min(times)


def measure(folder: Path, key: str, side: str) -> dict[str, Any]:
    line = [sys.executable, "-m", "benchmarks.measure", str(folder), key, side]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    if done.returncode:
        say(done.stderr)
        raise UserError(f"{key} ({side}) failed with exit code {done.returncode}.")
    return json.loads(done.stdout.splitlines()[-1])


def row(folder: Path, key: str, lengths: list[int], rates: dict[str, float]) -> dict[str, Any]:
    ours = measure(folder, key, "ours")
    found = {"unit": "frames/s" if key.startswith(("load", "describe")) else "clips/s"}
    found |= {"ours": ours["items"] / ours["seconds"], "seconds": ours["seconds"], "peak_gb": ours["peak_gb"]}
    if key == "busy":
        return found | {"busy": ours["busy"]}
    if not key.endswith("16gb"):
        theirs = measure(folder, key, "baseline")
        found |= {"baseline": theirs["items"] / theirs["seconds"], "baseline_peak_gb": theirs["peak_gb"]}
        found["ratio"] = theirs["seconds"] / ours["seconds"]
        if "tokens" in ours:
            found["same_tokens"] = ours["tokens"] == theirs["tokens"]
    if work := ours.get("flops") or flops(key, lengths):
        found["floor_share"] = (
            work / rates["float32" if key.startswith(("evaluate", "translate")) else "mixed"] / ours["seconds"]
        )
    return found


def table(rows: dict[str, dict]) -> str:
    columns = {"baseline": "{:.4g}", "ours": "{:.4g}", "ratio": "{:.2f}x", "baseline_peak_gb": "{:.1f}"}
    columns |= {"peak_gb": "{:.1f}", "floor_share": "{:.0%}"}
    lines = ["| Key | Unit | Authors' recipe | Ours | Ratio | Their peak GB | Our peak GB | Share of the floor |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|--:|")
    for key, found in rows.items():
        cells = [style.format(found[name]) if name in found else "" for name, style in columns.items()]
        lines.append("| " + " | ".join([f"`{key}`", found["unit"], *cells]) + " |")
    if "evaluate" in rows:
        lines.append(f"\nevaluate gave the same tokens as the recipe: {rows['evaluate']['same_tokens']}")
    if "busy" in rows:
        lines.append(f"The loader keeps the device {rows['busy']['busy']:.0%} busy.")
    return "\n".join(lines)


@command
def main(args: Options) -> None:
    work = workloads(args.tiny)
    keys = args.only.split(",") if args.only else list(work)
    if unknown := set(keys) - set(work):
        raise UserError(f"there is no row {min(unknown)}; the rows are {', '.join(work)}.")
    rates = {"float32": peak_rate(torch.float32)}
    rates["mixed"] = peak_rate(torch.float16) if GPU else rates["float32"]
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    device = torch.cuda.get_device_name() if GPU else cpu
    machine = f"{device}, {rates['mixed'] / 1e9:.0f} GFLOP/s, torch {torch.__version__}"
    rows = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plan = {"image_size": 32 if args.tiny else 224, "mllm": "tiny" if args.tiny else "7B" if GPU else "small"}
        (folder / "plan.json").write_text(json.dumps(plan))
        toy = {"d_model": 32, "layers": 1, "attention_heads": 2, "ffn_dim": 32, "vocab": 2400}
        if not all(key.startswith(("load", "describe")) for key in keys):
            # In a process of its own, because a child's peak memory starts from its parent's.
            sizes = toy if args.tiny else synthetic.MBART_LARGE
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(synthetic.write_mbart, folder / "lm", sizes).result()
        for key in keys:
            lengths, *frames = work[key]
            synthetic.write_dataset(folder / key, {"train": lengths, "dev": [2, 3]}, *frames)
            rows[key] = row(folder, key, lengths, rates)
            say(f"{key}: {json.dumps(rows[key])}")
    print(json.dumps({"machine": machine} | rows) if args.json else f"{machine}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
