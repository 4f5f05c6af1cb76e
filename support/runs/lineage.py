"""What makes a run this run: its settings, its data, and the weights that it started from."""

import json
import os
import zlib
from dataclasses import asdict, fields, replace

import torch

from model import Config
from support.descriptions.sources import authors_checksum
from support.descriptions.store import NOT_FITTED
from support.descriptions.task import PROMPTS
from support.errors import UserError
from support.options import changed_names, describe_change
from support.runs import record
from support.runs.checkpoint import PATHS, Checkpoint, unknown_setting
from support.runs.header import PARENT, Settings
from support.runs.options import RunOptions
from support.runs.parent import Parent
from support.runs.record import Record
from support.runs.seen import Seen
from support.runs.training_data import TrainingData

# The settings that may change when a run resumes. What the paths lead to is compared instead.
MAY_CHANGE = {
    *PATHS,
    *("out", "checkpoint", "init_from", "columns", "skip_bad_clips"),
    *("workers", "precision", "chunk_frames", "compile"),
    *("save_minutes", "tensorboard", "log_every", "eval_every"),
}
# The flags that a Record has in another form, or that cannot change a result.
NOT_RECORDED = {
    *PATHS,
    *("out", "checkpoint", "columns", "fps", "lang", "skip_bad_clips", "limit", "seed"),
    *("workers", "compile", "save_minutes", "tensorboard", "log_every", "inherited"),
}
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
DESCRIBED = "describe.py's settings"
START_AGAIN = "choose another --out, or rename that folder to start again"


class Lineage:
    def __init__(
        self, args: RunOptions, data: TrainingData, parent: Parent | None, lm_checksum: int
    ) -> None:
        self.args = args

        # The flags, over what the data has decided.
        self.settings: Settings = asdict(data.config) | asdict(args) | {"lang": data.lang}
        del self.settings["inherited"]
        network = {field.name for field in fields(Config)}
        self.run_flags = [name for name in self.settings if name not in network]

        # The ancestors are the checksums of the parent's weights, and of each save since.
        self.parent = parent
        self.ancestors = [parent.checksum] if parent else []

        # All that must be the same for the run to resume.
        clips = data.train + data.dev
        listing = [(clip.name, clip.text, clip.frames) for clip in clips]
        descriptions_checksum = authors_checksum(data.descriptions, data.train)
        self.identity = {
            **{name: value for name, value in self.settings.items() if name not in MAY_CHANGE},
            "the data's checksum": json_checksum(listing),
            "the checksum of the clips' pixels": json_checksum([clip.stamp for clip in clips]),
            DESCRIBED: data.descriptions.settings if data.descriptions else None,
            "the checksum of the authors' descriptions": descriptions_checksum,
            PARENT: parent.checksum if parent else None,
        }

        # Later commands inherit the rate that was used. An inherited one may have been overridden.
        if args.fps is not None:
            self.settings["fps"] = data.corpus.fps

        # What evaluate.py must say beside a score, from this run and those before it.
        self.seen = Seen.by(None)
        self.trial = args.limit
        if data.corpus.manifest is not None:
            self.trial = self.trial or data.corpus.manifest.limit
        earlier_headers = [parent.checkpoint.header] if parent else []
        if data.extractor is not None:
            earlier_headers.append(data.extractor.header)
        for header in earlier_headers:
            self.seen = self.seen.joined(Seen.by(header))
            self.trial = self.trial or header.trial
        self.seen = self.seen.plus("train", data.train).plus("dev", data.dev)

        self.records = parent.checkpoint.records if parent else []
        self.records.append(record_of(args, data, lm_checksum, descriptions_checksum))
        self.round_trip = data.round_trip
        self.encoder = data.encoder
        self.tokenizer_fingerprint = data.tokenizer_fingerprint
        if parent and parent.checkpoint.header.lm_checksum == lm_checksum:
            parent.checkpoint.check_tokenizer(self.tokenizer_fingerprint, args.lm)

    def adopt(self, saved: Checkpoint) -> None:
        """Go on from a checkpoint in the run's folder. One of another run is refused."""
        earlier = self.identity_of(saved)
        if self.parent and earlier.get(PARENT) in self.parent.acceptable_checksums:
            self.identity[PARENT] = earlier[PARENT]

        unknown = saved.header.settings.keys() - self.settings.keys()
        if unknown:
            raise unknown_setting(saved.path, min(unknown))
        changed = changed_names(earlier, self.identity)
        if changed:
            raise self.refusal(saved, changed)
        saved.check_tokenizer(self.tokenizer_fingerprint, self.args.lm)

        both = saved.header.ancestors + self.ancestors
        self.ancestors = list(dict.fromkeys(both))  # in order, and each once

        # What the run began from stays as it was, even if another file now stands in for that.
        if saved.header.training:
            *before, so_far = saved.records
            own = self.records[-1]
            if so_far.code_checksum != own.code_checksum:  # its weights come from both
                both_codes = json_checksum([so_far.code_checksum, own.code_checksum])
                own = replace(own, code_checksum=both_codes)
            self.records = [*before, own]

    def identity_of(self, saved: Checkpoint) -> Settings:
        """A run from before a flag was added has that flag's default."""
        defaults = asdict(type(self.args)())
        identity = defaults | saved.header.identity
        if identity.get(DESCRIBED):
            identity[DESCRIBED] = NOT_FITTED | identity[DESCRIBED]
        return identity

    def refusal(self, saved: Checkpoint, changed: list[str]) -> UserError:
        earlier = self.identity_of(saved)
        is_warm_start = self.args.init_from or saved.header.settings.get("init_from")

        changes = []
        for name in changed:
            if name == PARENT and is_warm_start and not self.args.init_from:
                changes.append(f"it began with --init-from {saved.header.settings['init_from']}")
            elif name == PARENT and is_warm_start:
                changes.append("it did not start from the same --init-from")
            else:
                changes.append(describe_change(name, earlier[name], self.identity[name]))

        advice = START_AGAIN
        is_last = saved.path == self.args.last_checkpoint()  # only that can stand in for the parent
        if changed == [PARENT] and earlier[PARENT] is not None and is_last:
            flag = "--init-from" if is_warm_start else "--checkpoint"
            advice = f"go on as it began with {flag} {saved.path}, {START_AGAIN}"
        cause = f"{saved.path.parent} holds a run with other settings ({'; '.join(changes)})"
        return UserError(f"{cause}; {advice}.")


def record_of(
    args: RunOptions, data: TrainingData, lm_checksum: int, descriptions_checksum: int | None
) -> Record:
    defaults = asdict(type(args)())
    network_flags = {field.name for field in fields(Config)}
    network = {}
    flags = {}
    for name, value in asdict(args).items():
        if name in NOT_RECORDED or value == defaults[name]:
            continue
        if name in network_flags:
            network[name] = value
        else:
            flags[name] = value
    flags["precision"] = PRECISIONS[args.dtype]  # what "auto" has come to
    if args.init_from:  # whose own records say what it is
        flags["init_from"] = True

    described = None
    if data.descriptions is not None:
        described = dict(data.descriptions.settings)
        del described["aspect"]  # which is no flag
        for number, prompt in PROMPTS.items():
            if described.get("prompt") == prompt:
                described["prompt"] = number
        if descriptions_checksum is not None:
            described["mllm"] += f" ({descriptions_checksum:08x})"

    clips = data.train + data.dev
    return Record(
        stage=args.stage,
        seed=args.seed,
        network=network,
        flags=flags,
        described=described,
        features=args.video and clips[0].is_features,
        lm=args.lm,
        lm_checksum=lm_checksum,
        data=os.path.abspath(args.data),
        clips_checksum=json_checksum([data.config.frame_rate, *(clip.stamp for clip in clips)]),
        sentences_checksum=json_checksum([data.lang, *(clip.text for clip in clips)]),
        commit=record.commit(),
        code_checksum=record.code_checksum(),
    )


def json_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
