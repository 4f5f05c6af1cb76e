"""The files of an evaluation, with one self-contained HTML page. Every text in it goes through Jinja's escaping."""

import base64, contextlib, difflib, functools, io, json, zlib
from pathlib import Path
from typing import Any
import jinja2
import numpy as np
from PIL import Image
from torch import Tensor
from support import checkpoint, files, video
from support.cli import UserError, say
from support.descriptions import open_descriptions

STRIP = 8  # frames shown of a clip


def jpeg(frame: np.ndarray | Tensor) -> str:
    image = Image.fromarray(frame.permute(1, 2, 0).numpy() if isinstance(frame, Tensor) else frame)
    image.thumbnail((200, 200))
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def strip(clip: video.Clip) -> dict[int, np.ndarray]:
    indices = sorted({int((k + 0.5) * clip.frames / STRIP) for k in range(STRIP)})
    return dict(zip(indices, video.read_frames(clip, indices), strict=True))


def marked(hypothesis: list[str], reference: list[str], space: str) -> dict[str, list[tuple[bool, str]]]:
    """Both sentences as runs of words, each with whether the other sentence has it, as in Table 7."""
    runs = difflib.SequenceMatcher(None, reference, hypothesis, autojunk=False).get_opcodes()
    wanted = [(tag == "equal", space.join(reference[a:b])) for tag, a, b, _, _ in runs if a < b]
    found = [(tag == "equal", space.join(hypothesis[a:b])) for tag, _, _, a, b in runs if a < b]
    return {"Reference": wanted, "Translation": found}


def page(found: dict, metrics: dict, examples: list[dict], views: dict, args: Any) -> str:
    """`views` has a clip's frames before and after augmentation."""
    file = Path(found["checkpoint"]).absolute()
    run = file.parent.parent if file.parent.name == "finetune" else file  # a file holds no logs
    rerun = True  # whether the folder's stage 1, and so its curves, may be another than this checkpoint's
    with contextlib.suppress(UserError):
        infos = [checkpoint.read_ours(path)[1] for path in run.glob("pretrain/????.safetensors")]
        rerun = bool(infos) and not any(found["stage_1"] in info["ancestors"] for info in infos)
    stored = run / "pretrain/similarity.json"
    store = functools.cache(lambda: open_descriptions(args, []))

    def descriptions(clip: video.Clip) -> list[str]:
        try:
            store().check([clip])
            return store().texts(clip)
        except UserError:  # evaluation needs no descriptions, and shows those that there are
            return [""] * clip.frames

    logs = {stage: files.read_log(run / stage) for stage in ["finetune"] + ["pretrain"] * (not rerun)}
    matrix = json.loads(files.read_text(stored)) if stored.exists() and not rerun else None
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        {"jpeg": jpeg, "strip": strip, "marked": marked, "descriptions": descriptions, "logs": logs, "matrix": matrix}
        | {"found": found, "metrics": metrics, "examples": examples, "views": views}
        | {"checkpoint": "/".join(file.parts[-3:]), "steps": files.read_log(run / "finetune", "steps.jsonl")}
    )


def save(stem: Path, contents: dict[str, str]) -> None:
    """Write test.txt and its companions, by suffix. An earlier result that differs stays, under a name of its own."""
    with files.lock(stem.parent):
        paths = {suffix: stem.with_suffix(suffix) for suffix in contents}
        old = {suffix: files.read_text(path) for suffix, path in paths.items() if path.exists()}
        if ".json" in old and any(old[suffix] != contents[suffix] for suffix in old if suffix != ".html"):
            found, checksum = json.loads(old[".json"]), zlib.crc32((old[".json"] + old.get(".txt", "")).encode())
            label = f"{Path(found['checkpoint']).stem}-beams{found['beams']}-bleu{found['bleu4']:.2f}-{checksum:08x}"
            for suffix, content in old.items():
                files.write(stem.with_name(f"{stem.name}.{label}{suffix}"), content)
            say(f"The earlier result is now {stem}.{label}.*")
            paths[".json"].unlink()  # it is written last, so it never stands beside the files of another result
        for suffix, content in contents.items():
            files.write(paths[suffix], content)
