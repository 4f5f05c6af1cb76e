"""The operator calls in a training step. Each costs Python some microseconds that no GPU can shorten."""

import os
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch
from torch.utils._python_dispatch import TorchDispatchMode  # the import that "Extending PyTorch" documents
import finetune
import pretrain
from benchmarks import synthetic
from support.state import State

CLIPS = {"pretrain": (4, 16), "finetune": (2, 8)}  # the paper's batch on each of four GPUs, and on one


class Calls(TorchDispatchMode):
    """Counts every operator but views and the profiler's marks, which launch no kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        self.counts[operator.__name__] += not operator.is_view and operator.namespace != "profiler"
        return operator(*args, **options or {})


def second_step(script: Any, flags: str) -> Counter[str]:
    """The real command's calls, from the batch's arrival to the optimiser's step. An epoch must be one step."""
    calls, record, end_epoch = Calls(), State.record, State.end_epoch

    def start(state: State, *args: Any, **options: Any) -> bool:
        is_best = end_epoch(state, *args, **options)
        if state.step == 1:
            calls.__enter__()
        return is_best

    def stop(state: State, *args: Any, **options: Any) -> None:
        if state.step == 1:
            calls.__exit__(None, None, None)
        record(state, *args, **options)

    with patch.multiple(State, record=stop, end_epoch=start):
        script.main([*flags.split("|"), "--epochs", "2", "--precision", "bf16"])
    return calls.counts


def count_both_stages(folder: Path, layers: int = 12) -> dict[str, dict[int, int]]:
    """On the CPU under autocast, with the full depth and a small width, which changes no count."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sizes = {"d_model": 16, "layers": layers, "attention_heads": 2, "ffn_dim": 16, "vocab": 2400}
    synthetic.write_mbart(folder / "lm", sizes)
    found: dict[str, dict[int, int]] = {stage: {} for stage in CLIPS}
    for n in (0, 1):
        for script, more in (
            (pretrain, f"--lm|{folder / 'lm'}|--lang|de|--no-imagenet|--image-size|32"),
            (finetune, "--max-new-tokens|2"),
        ):
            stage, out = script.Options.stage, folder / f"run{n}"
            data = folder / f"{stage}{(B := CLIPS[stage][n])}"
            synthetic.write_dataset(data, {"train": [1 + i % 2 for i in range(B)], "dev": [3]}, (32, 32))
            if script is pretrain:
                synthetic.write_descriptions(data, out / "descriptions")
            found[stage][B] = second_step(script, f"--data|{data}|--out|{out}|--batch-size|{B}|{more}").total()
    return found
