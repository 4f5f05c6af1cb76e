"""Errors that a user can put right."""

import re


class UserError(Exception):
    """A command shows it as one sentence, without a traceback."""


def first_line(error: BaseException) -> str:
    """The start of an error's message, without a full stop, to go inside another sentence."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether PyTorch could not allocate a tensor. On a CPU, only the message tells."""
    if not isinstance(error, RuntimeError):
        return False
    return bool(re.search("out ?of ?memory|t allocate memory", repr(error), re.IGNORECASE))
