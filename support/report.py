"""One self-contained HTML page about an evaluation. Every text goes through the template's escaping."""

import base64
import difflib
import functools
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from support import video
from support.cli import UserError
from support.datasets import Clip
from support.descriptions import open_descriptions
from support.files import read_log, read_text

STRIP, MATRIX, EACH = 8, 24, 3  # frames shown of a clip, clips in the matrix, and clips in each group


class Example(NamedTuple):
    clip: Clip
    hypothesis: list[str]  # words
    reference: list[str]
    rouge: float


def jpeg(frame: np.ndarray | Tensor) -> str:
    image = Image.fromarray(frame.permute(1, 2, 0).numpy() if isinstance(frame, Tensor) else frame)
    image.thumbnail((200, 200))
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def strip(clip: Clip) -> dict[int, np.ndarray]:
    indices = sorted({int((k + 0.5) * clip.frames / STRIP) for k in range(STRIP)})
    return dict(zip(indices, video.read_frames(clip.path, clip.frames, indices), strict=True))


def marked(hypothesis: list[str], reference: list[str], space: str) -> dict[str, list[tuple[bool, str]]]:
    """Both sentences as runs of words, each with whether the other sentence has it, as in Table 7."""
    runs = difflib.SequenceMatcher(None, reference, hypothesis, autojunk=False).get_opcodes()
    return {
        "Reference": [(tag == "equal", space.join(reference[a:b])) for tag, a, b, _, _ in runs if a < b],
        "Translation": [(tag == "equal", space.join(hypothesis[a:b])) for tag, _, _, a, b in runs if a < b],
    }


def page(found: dict, metrics: dict, examples: list[Example], similarity: dict, views: dict, args: Any) -> str:
    """`similarity` has the texts and cosines of Eq. (5), and `views` a clip's frames before and after augmentation."""
    checkpoint = Path(found["checkpoint"]).absolute()
    run = checkpoint.parent.parent if checkpoint.parent.name == "finetune" else checkpoint  # a file holds no logs
    matrices = {"After stage 2, which does not train on this loss": similarity}
    if (stored := run / "pretrain/similarity.json").exists():
        matrices = {"After stage 1, on the first dev batch": json.loads(read_text(stored))} | matrices
    ranked, n = sorted(examples, key=lambda example: -example.rouge), max(1, min(EACH, len(examples) // 3))
    store = functools.cache(lambda: open_descriptions(args.out, args.descriptions_from, []))

    def descriptions(clip: Clip) -> list[str]:
        try:
            store().check([clip])
            return store().texts(clip)
        except UserError:  # evaluation needs no descriptions, and shows those that there are
            return [""] * clip.frames

    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        {"jpeg": jpeg, "strip": strip, "marked": marked, "descriptions": descriptions, "MATRIX": MATRIX},
        found=found,
        checkpoint="/".join(checkpoint.parts[-3:]),
        metrics=metrics,
        logs={stage: read_log(run / stage) for stage in ("pretrain", "finetune")},
        matrices=matrices,
        groups={"Best": ranked[:n], "Typical": ranked[(len(ranked) - n) // 2 :][:n], "Worst": ranked[-n:]},
        views=views,
    )
