"""Video in, sentence out. It needs neither the MLLM nor descriptions.

    python translate.py clip.mp4 frames_folder/ videos_folder/ table.csv --out runs/mmslt

It prints each clip's name, a tab and its sentence. From Python:

    from translate import Translator
    translator = Translator.load("runs/mmslt/finetune/best.safetensors")
    print(translator.translate("clip.mp4"))
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple
import numpy as np
import torch
from data import Loader, Streams, center_crop, join
from model import MMSLT
from support import checkpoint, datasets, memory, ranks
from support.cli import LEADER, TranslationOptions, UserError, command, progress, say
from support.inference import beam_search, for_inference
from support.language import Tokenizer, too_long
from support.video import IMAGES, VIDEOS, Clip

BATCH_FRAMES = 16_000  # a batch of long clips has fewer of them


class Translation(NamedTuple):
    text: str
    ids: list[int]


class Translator:
    def __init__(
        self, model: MMSLT, tokenizer: Tokenizer, max_new_tokens: int = 150, beams: int = 8, batch_size: int = 32
    ) -> None:
        self.model, self.tokenizer, self.beams, self.batch_size = for_inference(model), tokenizer, beams, batch_size
        max_new_tokens *= 5 if "ByT5" in type(tokenizer.inner).__name__ else 1  # its tokens are bytes
        self.max_new_tokens = min(max_new_tokens, model.lm.config.max_position_embeddings)

    @classmethod
    def load(cls, path: str | Path, lm: str | None = None, lang: str | None = None, **search: int) -> "Translator":
        """From a checkpoint of finetune.py, or the authors'. `search` takes max_new_tokens, beams and batch_size."""
        model, tokenizer = checkpoint.Checkpoint.read(path, "finetune").network(ranks.device(), lm=lm, lang=lang)
        return cls(model, tokenizer, **search)

    def translate(self, clip: Any, fps: float | None = None) -> Any:
        """The sentence for a video file, a folder of frames, or an array of RGB frames. `fps` is the rate of frames.

        A list of those gives a list, with None for a clip that cannot be read.
        """
        many = isinstance(clip, list | tuple) and all(np.ndim(x) != 3 for x in clip)
        results = self.translate_clips([open_clip(x, fps) for x in (clip if many else [clip])])
        for problem in (result for result in results if isinstance(result, str)):
            if not many:
                raise UserError(problem)
            say(problem)
        return [getattr(result, "text", None) for result in results] if many else results[0].text

    def split(self, clips: Sequence[Clip], loader: Loader | None = None) -> list[Translation]:
        """Every clip's translation, once, however many ranks share the work."""
        results = ranks.collect(self.translate_clips(ranks.share(clips), loader))
        for problem in (result for result in results if isinstance(result, str)):
            raise UserError(problem)
        return results

    @torch.no_grad()
    def translate_clips(self, clips: Sequence[Clip], loader: Loader | None = None) -> list[Any]:
        """Each clip's Translation, or the reason why there is none. Only a few frames are in memory at a time."""
        model, loader = self.model, loader or Loader(self.model.config)
        if model.config.descriptions and not model.psi_dm and not loader.descriptions:
            raise UserError("this checkpoint has no mapper, so it needs stored descriptions; use evaluate.py.")
        results: dict[Clip, Any] = {clip: clip.problem or too_long(clip, model) for clip in clips}
        lengths = {clip: len(clip.at_rate(model.config.frame_rate)) for clip in clips if not results[clip]}
        order = sorted(lengths, key=lambda clip: lengths[clip])  # like with like, for little padding
        pieces: dict[Clip, list[Streams]] = defaultdict(list)
        batch: dict[Clip, Streams] = {}
        psi_vis, S, decode = model.psi_vis, model.config.image_size, memory.InHalves(self.decode)
        features = memory.InHalves(lambda x: [psi_vis.features(center_crop(x, S)) if psi_vis else x[:, 0, 0, :0]])
        with progress(None, "translating", total=len(order), unit="clip", delay=2) as bar:
            for i, piece, _ in loader.load(loader.read, order):  # the workers' clips interleave
                if isinstance(piece, str):
                    results[order[i]] = piece
                    continue
                piece["V"] = torch.cat(features(piece.pop("frames")))  # F.2 line 5. Without video it has no columns.
                pieces[clip := order[i]].append(piece)
                if sum(len(piece["V"]) for piece in pieces[clip]) == lengths[clip]:
                    batch[clip] = join(pieces.pop(clip))
                    bar.update()
                if len(batch) >= min(self.batch_size, BATCH_FRAMES / lengths[clip]):
                    results.update(zip(batch, decode(list(batch.values())), strict=True))
                    batch = {}
            results.update(zip(batch, decode(list(batch.values())) if batch else [], strict=True))
        return [results[clip] for clip in clips]

    def decode(self, clips: list[Streams]) -> list[Translation]:
        """F.2 lines 6-8, with beam search. A clip is its V, and any other streams."""
        model, tokenizer = self.model, self.tokenizer
        out = model.encode([len(clip["V"]) for clip in clips], **join(clips))
        found = beam_search(model, out.M, out.mask, tokenizer.prefix, tokenizer.eos, self.beams, self.max_new_tokens)
        return [Translation(tokenizer.decode(ids), ids) for ids in found]


def open_clip(source: Any, fps: float | None = None) -> Clip:
    if isinstance(source, str | Path):
        return Clip(str(source), Path(source), fps=fps).checked()
    if (pixels := np.asarray(source)).dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise UserError(f"frames must be uint8 (T, height, width, 3), not {pixels.dtype} {pixels.shape}.")
    return Clip("the array", Path("the array"), fps=fps, pixels=pixels).checked()


@dataclass
class Options(datasets.DataOptions, TranslationOptions):
    clips: Annotated[list[str], "videos, folders of frames, folders of those, or tables"] = field(default_factory=list)
    split: Annotated[str | None, "train, dev or test: only those rows of a table with a split column"] = None
    data: str = ""  # no flags here
    skip_bad_clips: bool = True


def clips_in(name: str, args: Options) -> list[Clip]:
    """The clips that one argument stands for."""
    if Path(name).suffix.lower() in (".csv", ".tsv") or Path(name).stem == "labels":
        return datasets.Dataset(replace(args, data=name), needs_text=False).checked(args.split)
    inside = [Path(name, entry) for entry in datasets.entries(Path(name))]
    clips = [path for path in inside if path.suffix.lower() in VIDEOS or path.is_dir()]
    is_one_clip = not clips or sum(path.suffix.lower() in IMAGES for path in inside) > 10 * len(clips)  # not thumbnails
    return [open_clip(path, args.fps) for path in ([name] if is_one_clip else clips)]


@command
def main(args: Options) -> None:
    device, saved = ranks.start(), checkpoint.Checkpoint.read(args.checkpoint or args.best("finetune"), "finetune")
    args.typed.add("data")  # these clips are not the checkpoint's
    saved.inherit_settings(args, ("columns", "fps"))
    if not (clips := [clip for name in args.clips for clip in clips_in(name, args)][: args.limit]):
        raise UserError("name at least one video, folder or table with clips.")
    say(f"Translating with {saved.path}.")
    model, tokenizer = saved.network(device, lm=args.lm, lang=args.lang)
    translator = Translator(model, tokenizer, args.max_new_tokens, args.beams, args.batch_size)
    results = ranks.collect(translator.translate_clips(ranks.share(clips), Loader(model.config, workers=args.workers)))
    for clip, result in zip(clips, results, strict=True):
        if isinstance(result, str):
            say(result)
        elif LEADER:
            print(f"{clip.name}\t{result.text}")
    if problems := [result for result in results if isinstance(result, str)]:
        raise UserError(f"{len(problems)} of {len(clips)} clips were not translated: {problems[0]}")


if __name__ == "__main__":
    main()
