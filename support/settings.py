"""The settings that both stages share, and how stage 2 takes them over from stage 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from model import Config
from support import checkpoint
from support.checkpoint import Checkpoint
from support.cli import UserError
from support.datasets import DataOptions
from support.files import read_log

# What may change when a run resumes. The data, descriptions and language model are compared by content.
FREE = {"out", "checkpoint", "workers", "precision", "chunk_frames", "save_minutes", "tensorboard", "skip_bad_clips"}
FREE |= set(checkpoint.PATHS)


@dataclass
class RunOptions(Config, DataOptions):
    descriptions_from: Annotated[str | None, "folder of another run's descriptions, or of the authors' files"] = None
    seed: Annotated[int, "decides the initial weights, the order, the augmentation and the dropout"] = 0
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], "auto: bf16 or fp16 on a GPU, else fp32"] = "auto"
    chunk_frames: Annotated[int | None, "frames in ψ_vis at a time (default at 224 px: GPU 256, CPU 64)"] = None
    workers: Annotated[int | None, "loader processes a rank (default: the spare cores beside a GPU)"] = None
    save_minutes: Annotated[float, "save this often, besides after each epoch"] = 15
    tensorboard: Annotated[bool, "also log to OUT/STAGE/tensorboard"] = False
    epochs: int = 0  # each stage declares these three with its own defaults
    batch_size: int = 0
    lr: float = 0


def stage_one(args: RunOptions, named: str | None) -> Checkpoint:
    """The checkpoint that stage 2 starts from. `args` takes over its settings."""
    folder = Path(args.out, "pretrain")
    parent = Checkpoint.read(named or folder / "best.safetensors", "pretrain")
    done, due = len(read_log(folder)), parent.settings["epochs"]
    if not named and (folder / "last.safetensors").exists() and done < due:
        raise UserError(
            f"stage 1 has done {done} of its {due} epochs; finish it, or start from its best so far with "
            f"--checkpoint {parent.path}."
        )
    parent.hand_down(args, (*checkpoint.NETWORK, *checkpoint.DATA, "seed", "skip_bad_clips"))
    return parent
