"""The three splits of a data set, and the names that people give them."""

import re

from support.errors import UserError

SPLITS = ("train", "dev", "test")
SPLIT_WORDS = "train|training|dev|val|valid|validation|test|testing"


def split_named(word: str, where: str) -> str:
    """One of SPLITS."""
    if not re.fullmatch(SPLIT_WORDS, word.lower()):
        raise UserError(f"{where}: {word!r} is not train, dev or test.")
    return "dev" if word.lower().startswith("val") else word.lower().removesuffix("ing")


def splits_in(name: str) -> set[str]:
    """val_2024.csv has dev, train_videos has train, and latest.csv has none."""
    words = re.findall("[a-z]+", name.lower())
    return {split_named(word, name) for word in words if re.fullmatch(SPLIT_WORDS, word)}


def without_split(name: str) -> str:
    """Other projects write a clip's name as test/NAME."""
    first, slash, rest = name.partition("/")
    return rest if slash and first in SPLITS else name
