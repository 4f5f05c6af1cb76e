"""A clip of features: a .npy file with a row for each frame, (T, C)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support.errors import UserError, first_line

SUFFIX = ".npy"
MAX_WIDTH = 16_384  # C
MAX_ROWS = 10_000_000  # T, which is four days at 25 frames a second


def is_array(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def without_side_files(paths: list[Path]) -> list[Path]:
    """Beside a video or a folder of frames, a .npy file is not a clip but something about one."""
    return [path for path in paths if not is_array(path)] or paths


def open_array(path: Path) -> np.ndarray:
    """The array, mapped and not yet read. A file of pickled objects cannot be mapped."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path} is no .npy file of numbers: {first_line(error)}.") from None

    if array.dtype.kind not in "fiub":
        raise UserError(f"{path} holds {array.dtype}, and features must be real numbers.")
    if array.ndim != 2 or array.shape[1] == 0:
        cause = f"{path} has the shape {array.shape}"
        raise UserError(f"{cause}; features must be (T, C), with a row for each frame.")
    if len(array) > MAX_ROWS or array.shape[1] > MAX_WIDTH:
        limit = f"{MAX_ROWS:,} frames of {MAX_WIDTH:,} features"
        raise UserError(f"{path} has the shape {array.shape}, and the limit is {limit}.")
    return array


def read_rows(path: Path, rows: Sequence[int]) -> np.ndarray:
    """float32 (rows, C)"""
    array = open_array(path)
    if max(rows) >= len(array):
        raise UserError(f"{path} has lost frames since it was opened.")
    features = np.array(array[list(rows)], np.float32)
    if not np.isfinite(features).all():
        advice = "put a number, such as 0, where one is missing"
        raise UserError(f"{path} has values that are NaN or infinite; {advice}.")
    return features
