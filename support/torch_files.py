"""Reading a file of torch.save, such as those that the paper's authors released."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch

from support.errors import UserError


def plain_dict(*default_factory: object) -> dict:
    """Stands in for a defaultdict, whose factory could be any function."""
    return {}


def load(path: Path) -> Any:
    """Tensors and plain data alone, so no code runs. A tensor stays on disk until it is used."""
    allowed: list[Any] = [argparse.Namespace, dict, list, (plain_dict, "collections.defaultdict")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        asked_for = re.search(r"GLOBAL (\S+)", str(error))
        if asked_for:
            cause = f"{path} asks for {asked_for[1]}, which could run code"
            raise UserError(f"{cause}, so it is not loaded.") from None
        raise UserError(f"{path} is damaged, or is not a PyTorch file.") from None
