"""Video in, sentence out. It needs neither the MLLM nor descriptions.

    python translate.py clip.mp4 frames_folder/ videos_folder/ table.csv --out runs/mmslt

Each argument is a video, a folder of frames, a .npy file of features, a folder of those, or a
table. It prints each clip's name, a tab and its sentence. From Python:

    from translate import Translator
    translator = Translator.load("runs/mmslt/finetune/best.safetensors")
    print(translator.translate("clip.mp4"))
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro

from data import Batch, ClipDataset, frames_to_use, load_batches
from model import MMSLT
from support import cli, ranks
from support.console import LEADER, progress, say
from support.descriptions.sources import Descriptions
from support.errors import UserError
from support.language import Tokenizer
from support.options import Fit, TranslationOptions
from support.reading.arguments import entries_of_all, entry_for
from support.reading.clips import Clip, Entry, open_clip
from support.reading.file_cache import FileCache
from support.reading.limits import check_length
from support.reading.notices import Notices
from support.runs.checkpoint import Checkpoint
from support.runs.extractor import check_model_reads
from support.runs.network import load_network
from support.runs.settings import settle_translation
from support.speed.batching import group_by_length, run_in_groups
from support.speed.inference import for_inference
from support.speed.search import beam_search


@dataclass(frozen=True)
class Options(TranslationOptions):
    limit: int | None = None
    """Use the model of the trial with this --limit. Every clip is translated all the same."""

    # The clips are arguments here, and a bad one never stops the others. So these are no flags.
    data: tyro.conf.Suppress[str] = ""
    skip_bad_clips: tyro.conf.Suppress[bool] = True


class Translation(NamedTuple):
    text: str
    ids: list[int]


class Translator:
    """It works on a copy of the model in eval mode, and leaves the model itself as it is."""

    def __init__(
        self,
        model: MMSLT,
        tokenizer: Tokenizer,
        max_new_tokens: int = 150,
        beams: int = 8,
        batch_size: int = 32,
        workers: int | None = None,
    ) -> None:
        self.model = for_inference(model)
        self.tokenizer = tokenizer
        self.beams = beams
        self.batch_size = batch_size
        self.workers = workers
        self.notices = Notices(model.config)  # of the clips that were last translated

        if tokenizer.writes_bytes:  # ByT5
            max_new_tokens *= 5
        self.max_new_tokens = min(max_new_tokens, model.lm.config.max_position_embeddings)

    @classmethod
    def load(
        cls,
        path: str | Path,
        lm: str | None = None,
        lang: str | None = None,
        fit: Fit | None = None,
        **search: int,
    ) -> "Translator":
        """From a checkpoint of finetune.py, or the authors'.

        `search` takes max_new_tokens, beams and batch_size.
        """
        checkpoint = Checkpoint.read(path, "finetune")
        model, tokenizer = load_network(checkpoint, lm, lang, fit)
        return cls(model, tokenizer, **search)

    def translate(self, clip: Any, fps: float | None = None) -> Any:
        """The sentence for a video file, a folder of frames, or an array of RGB frames.

        `fps` is the rate of a folder or an array. A list of clips gives a list of sentences, with
        None for a clip that cannot be read.
        """
        # A list of frames, each (height, width, 3), is one clip.
        is_many = isinstance(clip, list | tuple) and all(np.ndim(item) != 3 for item in clip)
        if not is_many:
            [result] = self.translate_each([entry_for(clip, fps)])
            if isinstance(result, UserError):
                raise result
            return result.text

        texts: list[str | None] = []
        for result in self.translate_each([entry_for(item, fps) for item in clip]):
            if isinstance(result, UserError):
                say(str(result))
                texts.append(None)
            else:
                texts.append(result.text)
        return texts

    def translate_split(
        self, clips: Sequence[Clip], descriptions: Descriptions | None = None
    ) -> list[str]:
        """Every clip's sentence, with the work shared among the ranks. No clip may fail."""
        mine = self.translate_each(ranks.share(clips), descriptions)
        texts = []
        for result in ranks.collect(mine):
            if isinstance(result, UserError):
                raise result
            texts.append(result.text)
        return texts

    def translate_each(
        self, entries: Sequence[Entry], descriptions: Descriptions | None = None
    ) -> list[Translation | UserError]:
        """For each clip, its translation, or the error that kept it from having one."""
        config = self.model.config
        if config.descriptions and not config.mapper and descriptions is None:
            cause = "this checkpoint has no mapper, so it needs stored descriptions"
            raise UserError(f"{cause}; use evaluate.py.")

        results: dict[Entry, Translation | UserError] = {}
        clips: dict[Entry, Clip] = {}
        lengths = []
        cache = FileCache()
        for entry in dict.fromkeys(entries):
            try:
                clip = open_clip(entry, cache)
                T = len(frames_to_use(clip, config))
                check_length(clip, T, self.model)
                check_model_reads(clip, self.model, cache)
            except UserError as error:
                results[entry] = error
                continue
            clips[entry] = clip
            lengths.append(T)

        dataset = ClipDataset(list(clips.values()), config, descriptions)
        self.notices = dataset.notices

        def translate_groups(groups: list[list[int]]) -> Iterator[list[Translation]]:
            for batch in load_batches(dataset, groups, self.workers):
                yield self.translate_batch(batch)
                bar.update(len(batch.lengths))

        are_features = [clip.is_features for clip in clips.values()]
        groups = group_by_length(lengths, are_features, self.batch_size, config.image_size)
        names = [entry.name for entry in clips]
        with progress(None, "translating", total=len(clips), unit="clip", delay=2) as bar:
            translations = run_in_groups(translate_groups, groups, names)
        results.update(zip(clips, translations, strict=True))
        return [results[entry] for entry in entries]

    @torch.no_grad()
    def translate_batch(self, batch: Batch) -> list[Translation]:
        """F.2 lines 5-8. There is no true sentence to read, so beam search writes one (Sec. A)."""
        device = batch.frames.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.model.config.lm_bf16):
            out = self.model(**batch.inputs)
            sentences = beam_search(
                self.model, self.tokenizer, out.M, out.mask, self.beams, self.max_new_tokens
            )
        return [Translation(self.tokenizer.decode(ids), ids) for ids in sentences]


@cli.command
def main(argv: list[str]) -> None:
    args, names = cli.parse_with_paths(Options, argv, __doc__)
    args.check()
    args, checkpoint = settle_translation(args, cli.typed_flags(argv))
    ranks.start()

    entries = entries_of_all(names, args)  # a folder or a table stands for all its clips
    say(f"Translating with {checkpoint.path}.")
    model, tokenizer = load_network(checkpoint, args.lm, args.lang, args.fit)
    translator = Translator(
        model, tokenizer, args.max_new_tokens, args.beams, args.batch_size, args.workers
    )
    results = ranks.collect(translator.translate_each(ranks.share(entries)))

    errors = []
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UserError):
            say(str(result))
            errors.append(result)
        elif LEADER:
            print(f"{entry.name}\t{result.text}")
    if errors:
        raise UserError(f"{len(errors)} of {len(entries)} clips were not translated: {errors[0]}")


if __name__ == "__main__":
    main()
