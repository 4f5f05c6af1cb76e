"""Keeping an earlier evaluation, when a new one is about to take its files' names."""

import json
import zlib
from pathlib import Path
from typing import Any

from support import files
from support.console import say


def keep_earlier_result(stem: Path, contents: dict[str, str]) -> None:
    """Give the result in the folder a name of its own, unless the new contents have all of it."""
    earlier = {}
    for suffix in contents:
        if stem.with_suffix(suffix).exists():
            earlier[suffix] = stem.with_suffix(suffix).read_bytes()
    if ".json" not in earlier:
        return

    try:
        stored = json.loads(earlier[".json"])
        checkpoint = Path(stored["checkpoint"]).stem
        label = f"{checkpoint}-beams{stored['beams']:d}-bleu{stored['bleu4']:.2f}"
    except (ValueError, KeyError, TypeError):
        label = "damaged"
    else:
        if is_repeated(stored, earlier, contents):
            return

    checksum = zlib.crc32(earlier[".json"] + earlier.get(".txt", b""))
    kept = f"{stem.name}.{label}-{checksum:08x}"
    for suffix, content in earlier.items():
        files.write(stem.with_name(kept + suffix), content)
    say(f"The earlier result is now {stem.with_name(kept)}.*")

    # The JSON is written last, so it never stands beside the files of another result.
    stem.with_suffix(".json").unlink()


def is_repeated(stored: dict[str, Any], earlier: dict[str, bytes], new: dict[str, str]) -> bool:
    """Whether the new result has the same sentences and figures, and perhaps further figures."""
    texts = [suffix for suffix in earlier if suffix.endswith(".txt")]
    has_same_texts = all(earlier[suffix] == new[suffix].encode() for suffix in texts)
    return has_same_texts and stored.items() <= json.loads(new[".json"]).items()
