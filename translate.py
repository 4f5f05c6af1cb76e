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
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from data import Loader
from model import MMSLT, average
from support import ranks, video
from support.beam import beam_search
from support.checkpoint import Checkpoint
from support.cli import LEADER, Argv, Flags, UserError, command, parse, progress, say
from support.datasets import Clip
from support.inference import for_inference
from support.language import Tokenizer

BATCH_FRAMES = 16_000  # a batch of long clips has fewer of them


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
        positions = model.lm.config.max_position_embeddings
        self.max_new_tokens = min(max_new_tokens, positions)

    @classmethod
    def load(
        cls, checkpoint: str | Path, lm: str | None = None, lang: str | None = None, **search: int
    ) -> "Translator":
        """From a checkpoint of finetune.py, or the authors'. `search` takes max_new_tokens, beams and batch_size."""
        return cls(*Checkpoint.read(checkpoint, "finetune").network(ranks.device(), lm=lm, lang=lang), **search)

    def translate(self, clip: str | Path) -> str:
        """The sentence for a video file or a folder of frames."""
        return self.translate_clips(open_clips([clip]))[0].text

    def split(self, clips: Sequence[Clip], loader: Loader) -> list[Translation]:
        """Each clip's translation, once, however many ranks share the work."""
        check_lengths(clips, self.model.lm.config)
        return ranks.collect(self.translate_clips(ranks.share(clips), loader))

    @torch.no_grad()
    def translate_clips(self, clips: Sequence[Clip], loader: Loader | None = None) -> list[Translation]:
        config, tokenizer = self.model.config, self.tokenizer
        loader = loader or Loader(config.image_size)
        if config.descriptions and not config.mapper and not loader.descriptions:
            raise UserError("this checkpoint has no mapper, so it needs stored descriptions; use evaluate.py.")
        check_lengths(clips, self.model.lm.config)
        order = sorted(range(len(clips)), key=lambda i: clips[i].frames)  # like with like, for little padding
        features = iter(
            progress(
                self.features([clips[i] for i in order], loader), "translating", total=len(clips), unit="clip", delay=2
            )
        )
        results = {}
        while order:
            longest = clips[order[: self.batch_size][-1]].frames
            size = max(1, min(self.batch_size, BATCH_FRAMES // longest))
            batch, order = order[:size], order[size:]
            V, D = zip(*(next(features) for _ in batch), strict=True)
            out = self.model.encode(join(V), [clips[i].frames for i in batch], join(D))  # F.2 lines 6-7
            found = beam_search(
                self.model, out.M, out.mask, tokenizer.prefix, tokenizer.eos, self.beams, self.max_new_tokens
            )
            for i, ids, M in zip(batch, found, average(out.M, out.mask).tolist(), strict=True):
                results[i] = Translation(tokenizer.decode(ids), ids, M)
        next(features, None)  # a clip is found whole, or not, after its last frame
        return [results[i] for i in range(len(clips))]

    def features(self, clips: list[Clip], loader: Loader) -> Iterator[tuple[Tensor | None, Tensor | None]]:
        """Each clip's V (F.2 line 5) and stored D, in order. Only a few frames are in memory at a time."""
        pieces: dict[int, list] = defaultdict(list)
        due = 0
        for i, frames, D in loader.pieces(clips):
            pieces[i].append((self.model.psi_vis.features(frames) if self.model.psi_vis else None, D, len(frames)))
            while due < len(clips) and sum(piece[2] for piece in pieces[due]) == clips[due].frames:
                V, D, _ = zip(*pieces.pop(due), strict=True)
                yield join(V), join(D)
                due += 1


def join(parts: Sequence) -> Tensor | None:
    return None if parts[0] is None else torch.cat(list(parts))


def open_clips(paths: Sequence[str | Path]) -> list[Clip]:
    return [Clip(str(path), Path(path), frames=video.count_frames(Path(path))) for path in paths]


def check_lengths(clips: Sequence[Clip], lm_config: Any) -> None:
    most = 4 * (lm_config.max_position_embeddings - 1)  # T' = ⌈T/4⌉ + 1 must not pass the last position
    for clip in clips:
        if clip.frames > most:
            raise UserError(f"{clip.path} has {clip.frames} frames, and the limit is {most}; cut it into sentences.")


@dataclass
class Options(Flags):
    clips: Annotated[list[str], "video files or folders of frames"] = field(default_factory=list)
    out: Annotated[str, "the run's folder"] = "runs/mmslt"
    checkpoint: Annotated[str | None, "ours or the authors' (default: OUT/finetune/best.safetensors)"] = None
    lm: Annotated[str | None, "the language model, if it has moved or the checkpoint is the authors'"] = None
    lang: Annotated[str | None, "the language, for the authors' checkpoint"] = None
    max_new_tokens: Annotated[int, "the longest translation"] = 150
    beams: Annotated[int, "of the search"] = 8
    batch_size: Annotated[int, "clips decoded together"] = 32


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    if not args.clips:
        raise UserError("name at least one video file or folder of frames.")
    device, clips = ranks.start(), open_clips(args.clips)
    saved = Checkpoint.read(args.checkpoint or Path(args.out, "finetune/best.safetensors"), "finetune")
    say(f"Translating with {saved.path}.")
    model, tokenizer = saved.network(device, lm=args.lm, lang=args.lang)
    check_lengths(clips, model.lm.config)
    translator = Translator(model, tokenizer, args.max_new_tokens, args.beams, args.batch_size)
    translations = translator.split(clips, Loader(model.config.image_size))
    for clip, translation in zip(clips, translations, strict=True) if LEADER else ():
        print(f"{clip.name}\t{translation.text}")


if __name__ == "__main__":
    main()
