"""One self-contained HTML page about an evaluation. Every text goes through the template's escaping."""

import base64
import difflib
import functools
import io
import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data import augment, center_crop, resize
from evaluate import METRICS, by_character, rouge_l, words
from pretrain import similarity
from support import video
from support.cli import UserError
from support.datasets import Clip
from support.descriptions import open_descriptions
from support.files import read_log, read_text
from translate import Translation, Translator

STRIP, MATRIX, EACH = 8, 24, 3  # frames shown of a clip, clips in the matrix, and clips in each group
CURVES = [
    ("Stage 1: loss of Eq. (6)", "pretrain", {"loss": "train", "dev_loss": "dev"}),
    ("Stage 2: loss of Eq. (7)", "finetune", {"loss": "train"}),
    ("Stage 2: dev scores", "finetune", {"dev_bleu4": "BLEU-4", "dev_rouge_l": "ROUGE-L"}),
]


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


def examples(clips: list[Clip], translations: list[Translation], lang: str, args: Any) -> dict[str, list[dict]]:
    pairs = [(words(t.text, lang), words(clip.text, lang)) for t, clip in zip(translations, clips, strict=True)]
    scores = [100 * rouge_l(*pair) for pair in pairs]
    order = sorted(range(len(clips)), key=lambda i: -scores[i])
    n = max(1, min(EACH, len(order) // 3))
    middle = (len(order) - n) // 2
    groups = {"Best": order[:n], "Typical": order[middle : middle + n], "Worst": order[-n:]}
    space = "" if by_character(lang) else " "

    stored = functools.cache(lambda: open_descriptions(args.out, args.descriptions_from, []))

    def example(i: int) -> dict:
        try:
            stored().check([clips[i]])
            texts = stored().texts(clips[i])
        except UserError:  # evaluation needs no descriptions, and shows those that there are
            texts = [""] * clips[i].frames
        frames = [{"t": t + 1, "image": jpeg(frame), "text": texts[t][:1500]} for t, frame in strip(clips[i]).items()]
        return {
            "clip": clips[i],
            "rouge": scores[i],
            "frames": frames,
            "space": space,
            "lines": marked(*pairs[i], space),
        }

    return {title: [example(i) for i in group] for title, group in groups.items()}


def charts(out: Path) -> list[dict]:
    """The curves, as points in a box of 300 x 150."""
    found = []
    for title, stage, series in CURVES:
        if log := read_log(out / stage):
            top = max(row[key] for row in log for key in series) or 1
            xs = np.linspace(0, 300, len(log)) if len(log) > 1 else [150]
            lines = {
                label: " ".join(f"{x:.1f},{150 * (1 - row[key] / top):.1f}" for x, row in zip(xs, log, strict=True))
                for key, label in series.items()
            }
            found.append({"title": title, "top": top, "epochs": len(log), "lines": lines})
    return found


def matrices(clips: list[Clip], translations: list[Translation], translator: Translator, out: Path) -> list[dict]:
    """The cosines of Eq. (5): as stage 1 left them, if its folder is there, and for the evaluated checkpoint."""
    chosen = np.linspace(0, len(clips) - 1, min(len(clips), MATRIX)).round().astype(int)
    texts, limit = [clips[i].text for i in chosen], translator.model.lm.config.max_position_embeddings
    L = translator.model.psi_te([translator.tokenizer.encode(text)[:limit] for text in texts]).cpu()
    cosines = similarity(torch.tensor([translations[i].M for i in chosen]), L).tolist()
    found = [matrix("After stage 2, which does not train on this loss", texts, cosines)]
    if (stored := out / "pretrain/similarity.json").exists():
        found.insert(0, matrix("After stage 1, on the first dev batch", **json.loads(read_text(stored))))
    return found


def matrix(title: str, texts: list[str], cosines: list[list[float]]) -> dict:
    x = np.array(cosines)[:MATRIX, :MATRIX]
    shades = ((x - x.min()) / (np.ptp(x) + 1e-9)) ** 2
    rows = [(text, zip(row, shade, strict=True)) for text, row, shade in zip(texts, x, shades, strict=False)]
    return {"title": title, "rows": rows, "low": x.min(), "high": x.max(), "hits": (x.diagonal() >= x.max(1)).sum()}


def augmentations(clip: Clip, size: int) -> dict[str, list[str]]:
    recorded = list(strip(clip).values())
    frames = torch.stack([resize(frame, size) for frame in recorded])
    rows = {"As evaluation sees it": center_crop(frames, size)}
    for n in (1, 2, 3):
        rows[f"Training, draw {n}"] = augment(frames, recorded[0].shape[:2], size, np.random.default_rng(n + 1))
    return {label: [jpeg(frame) for frame in row] for label, row in rows.items()}


def page(found: dict, clips: list[Clip], translations: list[Translation], translator: Translator, args: Any) -> str:
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    checkpoint = Path(found["checkpoint"]).absolute()
    run = checkpoint.parent.parent if checkpoint.parent.name == "finetune" else checkpoint  # a file holds no logs
    return jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        found=found,
        checkpoint="/".join(checkpoint.parts[-3:]),
        metrics=METRICS,
        charts=charts(run),
        matrices=matrices(clips, translations, translator, run),
        groups=examples(clips, translations, found["lang"], args),
        augmentations=augmentations(clips[0], translator.model.config.image_size) if args.augmentation else {},
    )
