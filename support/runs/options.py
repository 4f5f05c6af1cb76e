"""The flags that both training scripts have."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch

from model import NetworkOptions
from support import ranks
from support.errors import UserError
from support.options import DataOptions, SearchOptions, require_not_negative, require_positive


@dataclass(frozen=True)
class RunOptions(NetworkOptions, DataOptions):
    stage: ClassVar[str]  # "pretrain" or "finetune"

    descriptions_from: str | None = None
    """The folder of another run's descriptions, or of the authors' files."""
    init_from: str | None = None
    """Start a new run from any checkpoint, one of ours or the authors'."""
    seed: int = 0
    """Decides the initial weights, the order of the clips, the augmentation and the dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """With auto, it is 16 bits where the device has them."""
    chunk_frames: int | None = None
    """Frames in ψ_vis at a time. It is otherwise as many as fit."""
    compile: bool = False
    """Run torch.compile on the backbone and the language model."""
    workers: int | None = None
    """Loader processes for each rank. Otherwise it takes the spare cores beside a GPU."""
    save_minutes: float = 15.0
    """Save this often, besides after each epoch."""
    tensorboard: bool = True
    """Also log to OUT/STAGE/tensorboard."""
    log_every: int = 10
    """Steps between the rows of OUT/STAGE/steps.jsonl."""

    # Each script gives these two its own defaults.
    epochs: int = 0
    batch_size: int = 0

    def check(self) -> None:
        super().check()
        require_positive(self, "chunk_frames", "log_every")
        require_not_negative(self, "seed", "workers", "save_minutes")
        if self.image_size < 32:
            raise UserError("--image-size must be at least 32.")
        if self.lm_bf16 and self.precision not in ("auto", "bf16"):
            raise UserError(
                "--lm-bf16 computes in bf16; leave out --precision, or add --no-lm-bf16."
            )
        if not self.video and (self.mapper or not self.descriptions):
            raise UserError("--no-video needs --no-mapper, and descriptions to translate from.")

    @property
    def dtype(self) -> torch.dtype:
        """That of autocast."""
        return ranks.autocast_type("bf16" if self.lm_bf16 else self.precision)

    def last_checkpoint(self) -> Path:
        return self.folder(self.stage) / "last.safetensors"

    def is_resumed(self) -> bool:
        """Whether an earlier command has saved a state for this run to go on from."""
        return self.last_checkpoint().exists()


@dataclass(frozen=True)
class Stage2Options(SearchOptions, RunOptions):
    """Also the search for the dev split, and what stage 2 starts from."""

    checkpoint: str | None = None
    """Stage 1's checkpoint, if it is not OUT/pretrain/best.safetensors."""
    from_scratch: bool = False
    """Do without stage 1 (Table 3, rows 1 and 2)."""

    def check(self) -> None:
        super().check()
        if self.init_from and (self.checkpoint or self.from_scratch):
            cause = "--init-from takes the place of stage 1"
            raise UserError(f"{cause}, so leave out --checkpoint and --from-scratch.")
        if self.from_scratch and self.descriptions and self.mapper:
            cause = "only stage 1 trains the mapper"
            raise UserError(f"{cause}, so --from-scratch needs --no-mapper or --no-descriptions.")
