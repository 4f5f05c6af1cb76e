"""Video in, sentence out. It needs neither the MLLM nor descriptions.

    python translate.py clip.mp4 frames_folder/ --checkpoint runs/mmslt/finetune/best.safetensors

From Python:

    from translate import Translator
    translator = Translator.load("runs/mmslt/finetune/best.safetensors")
    print(translator.translate("clip.mp4"))
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from data import Loader
from model import MMSLT, average
from support import ranks, video
from support.checkpoint import Checkpoint
from support.cli import LEADER, Argv, TranslationOptions, UserError, command, parse, progress, say
from support.datasets import Clip
from support.inference import beam_search, for_inference
from support.language import Tokenizer, check_frames
from support.memory import InHalves

BATCH_FRAMES = 16_000  # a batch of long clips has fewer of them


class Features(NamedTuple):
    V: Tensor | None  # (T, C)
    D: Tensor | None  # (T, C̄), only for a network without a mapper
    T: int


class Translation(NamedTuple):
    text: str
    ids: list[int]
    M: list[float]  # M̃, for the report's picture of Eq. (5)


class Translator:
    def __init__(
        self, model: MMSLT, tokenizer: Tokenizer, max_new_tokens: int = 150, beams: int = 8, batch_size: int = 32
    ) -> None:
        self.model, self.tokenizer = for_inference(model), tokenizer
        self.beams, self.batch_size = beams, batch_size
        self.max_new_tokens = min(max_new_tokens, model.lm.config.max_position_embeddings)

    @classmethod
    def load(cls, path: str | Path, lm: str | None = None, lang: str | None = None, **search: int) -> "Translator":
        """From a checkpoint of finetune.py, or the authors'. `search` takes max_new_tokens, beams and batch_size."""
        model, tokenizer = Checkpoint.read(path, "finetune").network(ranks.device(), lm=lm, lang=lang)
        return cls(model, tokenizer, **search)

    def translate(self, clip: str | Path) -> str:
        """The sentence for a video file or a folder of frames."""
        return self.translate_clips(open_clips([clip]))[0].text

    def split(self, clips: Sequence[Clip], loader: Loader | None = None) -> list[Translation]:
        """Each clip's translation, once, however many ranks share the work."""
        return ranks.collect(self.translate_clips(ranks.share(clips), loader))

    @torch.no_grad()
    def translate_clips(self, clips: Sequence[Clip], loader: Loader | None = None) -> list[Translation]:
        loader = loader or Loader(self.model.config)
        self.check(clips, loader)
        order = sorted(range(len(clips)), key=lambda i: clips[i].frames)  # like with like, for little padding
        results: dict[int, Translation] = {}
        batch: dict[int, Features] = {}
        decode = InHalves(self.decode)
        with progress(None, "translating", total=len(clips), unit="clip", delay=2) as bar:
            for n, features in enumerate(self.features([clips[i] for i in order], loader)):
                batch[order[n]] = features
                if len(batch) >= min(self.batch_size, BATCH_FRAMES / features.T) or n == len(clips) - 1:
                    results.update(zip(batch, decode(list(batch.values())), strict=True))
                    batch = {}
                bar.update()
        return [results[i] for i in range(len(clips))]

    def check(self, clips: Sequence[Clip], loader: Loader) -> None:
        if self.model.config.descriptions and not self.model.psi_dm and not loader.descriptions:
            raise UserError("this checkpoint has no mapper, so it needs stored descriptions; use evaluate.py.")
        check_frames(clips, self.model.lm.config.max_position_embeddings)

    def features(self, clips: list[Clip], loader: Loader) -> Iterator[Features]:
        """F.2 line 5 for each clip in turn. Only a few frames are in memory at a time."""
        psi_vis, due = self.model.psi_vis, 0
        pieces: dict[int, list[Features]] = defaultdict(list)
        for i, frames, D in loader.pieces(clips):
            pieces[i].append(Features(psi_vis.features(frames) if psi_vis else None, D, len(frames)))
            while due < len(clips) and sum(piece.T for piece in pieces[due]) == clips[due].frames:
                yield join(pieces.pop(due))
                due += 1

    def decode(self, clips: list[Features]) -> list[Translation]:
        """F.2 lines 6-8, with beam search."""
        model, tokenizer, (V, D, _) = self.model, self.tokenizer, join(clips)
        out = model.encode(V, [clip.T for clip in clips], D)
        found = beam_search(model, out.M, out.mask, tokenizer.prefix, tokenizer.eos, self.beams, self.max_new_tokens)
        pooled = average(out.M, out.mask).tolist()
        return [Translation(tokenizer.decode(ids), ids, M) for ids, M in zip(found, pooled, strict=True)]


def join(parts: list[Features]) -> Features:
    V, D, T = zip(*parts, strict=True)
    return Features(None if V[0] is None else torch.cat(V), None if D[0] is None else torch.cat(D), sum(T))


def open_clips(paths: Sequence[str | Path]) -> list[Clip]:
    return [Clip(str(path), Path(path), frames=video.count_frames(Path(path))) for path in paths]


@dataclass
class Options(TranslationOptions):
    clips: Annotated[list[str], "video files or folders of frames"] = field(default_factory=list)
    out: Annotated[str, "the run's folder"] = "runs/mmslt"
    lang: Annotated[str | None, "the language, for the authors' checkpoint"] = None


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    if not args.clips:
        raise UserError("name at least one video file or folder of frames.")
    device, clips = ranks.start(), open_clips(args.clips)
    saved = Checkpoint.read(args.checkpoint or Path(args.out, "finetune/best.safetensors"), "finetune")
    say(f"Translating with {saved.path}.")
    model, tokenizer = saved.network(device, lm=args.lm, lang=args.lang)
    translator = Translator(model, tokenizer, args.max_new_tokens, args.beams, args.batch_size)
    translations = translator.split(clips, Loader(model.config, workers=args.workers))
    if LEADER:
        for clip, translation in zip(clips, translations, strict=True):
            print(f"{clip.name}\t{translation.text}")


if __name__ == "__main__":
    main()
