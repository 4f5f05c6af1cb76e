"""The report of an evaluation: one HTML page that needs no other file. Jinja escapes every text."""

import base64
import difflib
import io
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from support import files
from support.descriptions.sources import Descriptions, open_descriptions
from support.errors import UserError
from support.reading.arguments import entry_for
from support.reading.clips import Clip, open_clip, read_frames
from support.reading.corpus import Corpus
from support.runs.checkpoint import read_header
from support.runs.diagnostics import PICTURE_FILE
from support.scoring.results import METRICS, Provenance, Result
from support.scoring.text import Convention

Preview = Callable[[Clip, int | None], Tensor]  # a clip and a seed -> frames as the model gets them
Rouge = Callable[[list[str], list[str]], float]  # evaluate.py's rouge_l

STRIP_FRAMES = 8  # that are shown of a clip
THUMBNAIL = (200, 200)


class Run(NamedTuple):
    """Some words in a row, and whether the other sentence has them too."""

    is_shared: bool
    text: str


@dataclass(frozen=True)
class Example:
    clip: Clip
    hypothesis: list[str]  # its words
    reference: list[str]
    space: str  # what stands between two of them
    rouge: float  # from 0 to 100
    other: list[str] | None  # with --compare, the words of the other system
    other_rouge: float


def examples(
    clips: list[Clip],
    hypotheses: list[str],
    others: list[str] | None,
    convention: Convention,
    rouge_l: Rouge,
) -> list[Example]:
    space = "" if convention.by_character else " "
    found = []
    for i, clip in enumerate(clips):
        hypothesis = convention.words(hypotheses[i])
        reference = convention.words(clip.text)
        other = convention.words(others[i]) if others else None
        rouge = 100 * rouge_l(hypothesis, reference)
        other_rouge = 100 * rouge_l(other or [], reference)
        found.append(Example(clip, hypothesis, reference, space, rouge, other, other_rouge))
    return found


def marked(hypothesis: list[str], reference: list[str], space: str) -> dict[str, list[Run]]:
    """Both sentences, with their differences marked as in Table 7."""
    reference_runs = []
    hypothesis_runs = []
    matcher = difflib.SequenceMatcher(a=reference, b=hypothesis, autojunk=False)
    for tag, a_start, a_end, b_start, b_end in matcher.get_opcodes():
        is_shared = tag == "equal"
        if a_start < a_end:
            reference_runs.append(Run(is_shared, space.join(reference[a_start:a_end])))
        if b_start < b_end:
            hypothesis_runs.append(Run(is_shared, space.join(hypothesis[b_start:b_end])))
    return {"Reference": reference_runs, "Translation": hypothesis_runs}


class Captions:
    """The descriptions of a clip's frames. Evaluation needs none, and shows those that exist."""

    def __init__(self, corpus: Corpus, descriptions_from: str | None) -> None:
        self.descriptions: Descriptions | None = None
        with suppress(UserError):
            self.descriptions = open_descriptions(corpus, descriptions_from)

    def __call__(self, clip: Clip) -> list[str]:
        if self.descriptions is not None:
            with suppress(UserError):
                self.descriptions.check([clip])
                return self.descriptions.texts(clip)
        return [""] * clip.frames


def strip(clip: Clip) -> dict[int, np.ndarray]:
    """A few frames from all through a clip, by their indices. Features have none to show."""
    if clip.is_features:
        return {}
    interval = clip.frames / STRIP_FRAMES
    indices = sorted({int((k + 0.5) * interval) for k in range(STRIP_FRAMES)})
    return dict(zip(indices, read_frames(clip, indices), strict=True))


def jpeg(frame: np.ndarray) -> str:
    """A small copy, as a URL that holds the picture itself."""
    image = Image.fromarray(frame)
    image.thumbnail(THUMBNAIL)
    content = io.BytesIO()
    image.save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def augmented_views(clip: Clip, preview: Preview) -> dict[str, np.ndarray]:
    """A clip's strip as evaluation sees it, and three times as training does."""
    short_clip = open_clip(entry_for(list(strip(clip).values())))
    short_clip = replace(short_clip, path=clip.path)  # which can decide how it is fitted
    views = {"As evaluation sees it": preview(short_clip, None)}
    for seed in (1, 2, 3):
        views[f"Training, draw {seed}"] = preview(short_clip, seed)
    return {label: frames.permute(0, 2, 3, 1).numpy() for label, frames in views.items()}


def is_own_stage_1(folder: Path, provenance: Provenance) -> bool:
    """Whether the stage 1 in this folder may be the checkpoint's. It may have been run anew."""
    paths = [folder / "best.safetensors", folder / "last.safetensors"]
    try:
        headers = [read_header(path) for path in paths if path.exists()]
    except UserError:  # a damaged stage 1 costs only its curves
        return False
    if not headers:
        return "init_from" not in provenance.training[-1].flags
    return any(provenance.stage_1 in header.own_checksums for header in headers)


def page(
    result: Result,
    provenance: Provenance,
    examples: list[Example],
    captions: Captions,
    preview: Preview | None,
) -> str:
    """With `preview`, it also shows the first clip before and after augmentation."""
    checkpoint = Path(provenance.checkpoint).absolute()
    logs = {}
    steps = []
    picture = None

    if checkpoint.parent.name == "finetune":  # it is in its run's folder, beside the logs
        logs["finetune"] = files.read_log(checkpoint.parent)
        steps = files.read_log(checkpoint.parent, "steps.jsonl")
        stage_1 = checkpoint.parent.with_name("pretrain")
        if is_own_stage_1(stage_1, provenance):
            logs["pretrain"] = files.read_log(stage_1)
            if (stage_1 / PICTURE_FILE).exists():
                picture = json.loads(files.read_text(stage_1 / PICTURE_FILE))

    views = {}
    if preview is not None and not examples[0].clip.is_features:
        views = augmented_views(examples[0].clip, preview)

    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        found=result.to_json(),
        notes=provenance.notes(),
        metrics=METRICS,
        checkpoint="/".join(checkpoint.parts[-3:]),
        logs=logs,
        steps=steps,
        matrix=picture,
        examples=examples,
        views=views,
        # The functions that the page calls.
        descriptions=captions,
        jpeg=jpeg,
        marked=marked,
        strip=strip,
    )
