"""The evaluation of a checkpoint on a split: its clips, what the model has seen, and its files."""

import json
import time
import zlib
from dataclasses import replace

from model import MMSLT
from support import files, projection, ranks
from support.console import LEADER, say
from support.descriptions.sources import Descriptions, check_encoder, open_descriptions
from support.language import Tokenizer
from support.options import EvaluationOptions
from support.reading.corpus import Corpus
from support.reading.notices import Notices
from support.runs import record
from support.runs.network import load_network
from support.runs.seen import Seen
from support.runs.settings import settle_evaluation
from support.scoring import report
from support.scoring.archive import keep_earlier_result
from support.scoring.mismatches import check_period_can_be_added
from support.scoring.pairing import Sentences
from support.scoring.results import Provenance, Result
from support.scoring.text import Convention
from support.splits import SPLITS


class Evaluation[Options: EvaluationOptions]:
    """`args` is evaluate.py's Options, and `typed` names those that were on the command line."""

    def __init__(self, args: Options, typed: set[str]) -> None:
        self.split = args.split_name or "test"
        self.args, self.checkpoint = settle_evaluation(args, typed)
        ranks.start()

        self.corpus = Corpus(self.args)
        self.lang = self.corpus.lang
        clips = self.corpus.clips([self.split], scored=True) if LEADER else []
        self.clips = ranks.from_first(clips)

        texts = [clip.text for clip in self.clips]
        names = [clip.name for clip in self.clips]
        self.references = Sentences(texts, names, f"the {self.split} split")
        if self.args.period:
            check_period_can_be_added(texts, self.references.source)

    def load_network(self) -> tuple[MMSLT, Tokenizer]:
        clips = f"{len(self.clips)} {self.split} clips of {self.args.data}"
        say(f"Translating {clips} with {self.checkpoint.path}.")
        network = load_network(self.checkpoint, self.args.lm, self.lang, self.args.fit)
        self.loaded_at = time.monotonic()
        return network

    def descriptions_for(self, model: MMSLT) -> Descriptions | None:
        """Only a model without a mapper needs them (Table 3, rows 2 and 4)."""
        if model.config.mapper or not model.config.descriptions:
            return None
        descriptions = open_descriptions(self.corpus, self.args.descriptions_from)
        check_encoder(descriptions, trained_with=self.checkpoint.header.encoder)
        descriptions.check(self.clips)
        return descriptions

    def provenance(self, notices: Notices) -> Provenance:
        header = self.checkpoint.header
        seen = Seen.by(header)
        earlier_splits = SPLITS[: SPLITS.index(self.split)] or ("train",)
        counts = {split: seen.count(split, self.clips) for split in earlier_splits}
        changed = notices.count()
        records = self.checkpoint.records
        return Provenance(
            seen=counts if seen.can_tell(self.clips) else None,
            resampled=changed.resampled,
            reshaped=changed.reshaped,
            fit=notices.config.fit,
            round_trip=header.round_trip,
            warning=self.warning(counts),
            split=self.split,
            data=self.args.data,
            beams=self.args.beams,
            max_new_tokens=self.args.max_new_tokens,
            step=header.progress.step if header.progress else None,
            weights=header.ancestors[-1] if header.ancestors else None,
            stage_1=header.ancestors[0] if header.ancestors else None,
            skipped=self.corpus.skipped_names(self.split),
            checkpoint=str(self.checkpoint.path),
            clips_checksum=zlib.crc32(repr([clip.stamp for clip in self.clips]).encode()),
            trial=self.limit or header.trial,
            code_checksum=record.code_checksum(),
            features=any(each.features for each in records),
            seed=records[-1].seed,
            commit=records[-1].commit,
            training=records,
        )

    @property
    def limit(self) -> int | None:
        """That of this command, or of the one that extracted its features."""
        manifest = self.corpus.manifest
        return self.args.limit or (manifest.limit if manifest else None)

    def warning(self, seen: dict[str, int]) -> str | None:
        warnings = []
        trial = self.checkpoint.header.trial
        if self.limit:
            warnings.append(f"Only a trial, on at most {self.limit} clips a split.")
        elif trial:
            warnings.append(f"Only a trial: the run started from one on {trial} clips a split.")

        overlaps = [f"{n} were in its {split} split" for split, n in seen.items() if n]
        if overlaps:
            some = f"some of these {len(self.clips)} clips ({' and '.join(overlaps)})"
            warnings.append(f"Not a held-out score: the model has seen {some}.")
        return " ".join(warnings) or None

    def save(
        self,
        result: Result,
        hypotheses: list[str],
        other: list[str] | None,
        notices: Notices,
        convention: Convention,
        rouge_l: report.Rouge,
        preview: report.Preview | None,
    ) -> Result:
        """Write the files of OUT/eval. Returns the result with its provenance."""
        seconds = time.monotonic() - self.loaded_at
        provenance = self.provenance(notices)
        result = replace(result, provenance=provenance)
        if not LEADER:
            return result

        examples = report.examples(self.clips, hypotheses, other, convention, rouge_l)
        captions = report.Captions(self.corpus, self.args.descriptions_from)
        contents = {
            ".txt": self.named_lines(hypotheses),
            ".ref.txt": self.named_lines(self.references.texts),
            ".html": report.page(result, provenance, examples, captions, preview),
            ".json": json.dumps(result.to_json(), indent=2) + "\n",
        }
        stem = self.args.folder("eval") / self.split
        with files.lock(stem.parent):
            keep_earlier_result(stem, contents)
            for suffix, content in contents.items():
                files.write(stem.with_suffix(suffix), content)
        say(f"Wrote {stem}.json, the translations in {stem}.txt and the report {stem}.html.")
        if self.args.limit:
            cost = projection.Cost(seconds, disk_bytes=0)
            written = sum(len(content) for content in contents.values())
            clips = self.clips
            projection.tell_for_one_pass(self.corpus, [self.split], clips, cost, clips, written)
        return result

    def named_lines(self, texts: list[str]) -> str:
        pairs = zip(self.clips, texts, strict=True)
        return "".join(f"{clip.name}\t{text}\n" for clip, text in pairs)
