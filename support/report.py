"""The files of an evaluation, with one self-contained HTML page. Every text in it goes through Jinja's escaping."""

import base64
import difflib
import functools
import io
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any
import jinja2
import numpy as np
from PIL import Image
from torch import Tensor
from support.checkpoint import read_ours
from support.cli import UserError, say
from support.descriptions import open_descriptions
from support.files import lock, read_log, read_text, write
from support.video import Clip, read_frames

STRIP, MATRIX, EACH = 8, 24, 3  # frames shown of a clip, clips in the matrix, and clips in each group


def jpeg(frame: np.ndarray | Tensor) -> str:
    image = Image.fromarray(frame.permute(1, 2, 0).numpy() if isinstance(frame, Tensor) else frame)
    image.thumbnail((200, 200))
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def strip(clip: Clip) -> dict[int, np.ndarray]:
    indices = sorted({int((k + 0.5) * clip.frames / STRIP) for k in range(STRIP)})
    return dict(zip(indices, read_frames(clip, indices), strict=True))


def marked(hypothesis: list[str], reference: list[str], space: str) -> dict[str, list[tuple[bool, str]]]:
    """Both sentences as runs of words, each with whether the other sentence has it, as in Table 7."""
    runs = difflib.SequenceMatcher(None, reference, hypothesis, autojunk=False).get_opcodes()
    wanted = [(tag == "equal", space.join(reference[a:b])) for tag, a, b, _, _ in runs if a < b]
    found = [(tag == "equal", space.join(hypothesis[a:b])) for tag, _, _, a, b in runs if a < b]
    return {"Reference": wanted, "Translation": found}


def page(found: dict, metrics: dict, examples: list[dict], similarity: dict, views: dict, args: Any) -> str:
    """`similarity` has the texts and cosines of Eq. (5), and `views` a clip's frames before and after augmentation."""
    checkpoint = Path(found["checkpoint"]).absolute()
    run = checkpoint.parent.parent if checkpoint.parent.name == "finetune" else checkpoint  # a file holds no logs
    matrices = {"After stage 2, which does not train on this loss": similarity}
    rerun = True  # whether the folder's stage 1, and so its curves, may be another than this checkpoint's
    with suppress(UserError):
        stage_1 = [x for path in run.glob("pretrain/????.safetensors") for x in read_ours(path)[1]["ancestors"]]
        rerun = bool(stage_1) and found["stage_1"] not in stage_1
    if not rerun and (stored := run / "pretrain/similarity.json").exists():
        matrices = {"After stage 1, on the first dev batch": json.loads(read_text(stored))} | matrices
    ranked, n = sorted(examples, key=lambda example: -example["rouge"]), max(1, min(EACH, len(examples) // 3))
    store = functools.cache(lambda: open_descriptions(args, []))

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
        logs={"pretrain": [] if rerun else read_log(run / "pretrain"), "finetune": read_log(run / "finetune")},
        matrices=matrices,
        groups={"Best": ranked[:n], "Typical": ranked[(len(ranked) - n) // 2 :][:n], "Worst": ranked[-n:]},
        views=views,
    )


def save(stem: Path, contents: dict[str, str]) -> None:
    """Write test.txt and its companions, by suffix. An earlier result that differs stays, under a name of its own."""
    with lock(stem.parent):
        paths = {suffix: stem.with_suffix(suffix) for suffix in contents}
        old = {suffix: read_text(path) for suffix, path in paths.items() if path.exists()}
        if ".json" in old and any(old[suffix] != contents[suffix] for suffix in old if suffix != ".html"):
            found, checksum = json.loads(old[".json"]), zlib.crc32((old[".json"] + old.get(".txt", "")).encode())
            label = f"{Path(found['checkpoint']).stem}-beams{found['beams']}-bleu{found['bleu4']:.2f}-{checksum:08x}"
            for suffix, content in old.items():
                write(stem.with_name(f"{stem.name}.{label}{suffix}"), content)
            say(f"The earlier result is now {stem}.{label}.*")
            paths[".json"].unlink()  # it is written last, so it never stands beside the files of another result
        for suffix, content in contents.items():
            write(paths[suffix], content)
