"""How a run was trained, in the terms that tell one experiment from another.

A checkpoint has a record for its own run, and for each run that it started from. Results and
settings.json repeat them, and tools.table groups runs by them.
"""

import shutil
import subprocess
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).parents[2]
TRAINING_CODE = ("model.py", "data.py", "pretrain.py", "finetune.py")  # the files that forks edit


@dataclass(frozen=True)
class Record:
    stage: str
    seed: int | None = None
    # Of the flags that can change the result, those that are not at their defaults.
    network: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    described: dict[str, Any] | None = None  # describe.py's settings, if descriptions were read
    features: bool = False  # whether the clips were features, and not pictures

    # Each of these has a name, and a checksum that stays when a folder moves or git is absent.
    lm: str | None = None
    lm_checksum: int | None = None
    data: str | None = None
    clips_checksum: int | None = None
    sentences_checksum: int | None = None
    commit: str | None = None
    code_checksum: int | None = None

    # Which of the run's weights were taken, if not the best of a run that had finished.
    is_last: bool = False
    epochs_done: int | None = None

    weights: int | None = None  # the checksum of weights that came without a record


def commit() -> str | None:
    """That of the checkout, with "-dirty" if it has been edited. None outside a checkout."""
    if not (SOURCE / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    done = subprocess.run(command, cwd=SOURCE, capture_output=True, text=True)
    return done.stdout.strip() or None


def code_checksum() -> int:
    return zlib.crc32(b"".join((SOURCE / name).read_bytes() for name in TRAINING_CODE))
