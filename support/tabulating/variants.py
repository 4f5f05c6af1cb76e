"""Which runs are seeds of one experiment, and what to call each experiment."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from support.errors import UserError
from support.options import TranslationOptions, flag
from support.runs.record import Record
from support.tabulating.saved import Saved

SHARED = ""  # in the place of a command, for what all of a run's stages have in common
PLAIN_LABEL = "default"  # of a row with none of the flags that set the others apart


class Key(NamedTuple):
    command: str
    name: str


@dataclass(frozen=True)
class Setting:
    value: object
    text: str = field(compare=False)  # a folder may have several names


type Variant = dict[Key, Setting]  # all that decides a result, except the seeds


def group(results: list[Saved], ignore: str) -> dict[str, list[Saved]]:
    """The results of each row, under its label, in the order in which they were named."""
    words = [word.strip().lower() for word in ignore.split(",")]
    ignored = {word.lstrip("-").replace("-", "_") for word in words}  # --lm-bf16 becomes lm_bf16
    every_variant = [variant_of(result) for result in results]
    unknown = ignored - {key.name for variant in every_variant for key in variant} - {""}
    if unknown:
        raise UserError(f"--ignore {min(unknown)}: none of the runs sets that.")

    variants: list[Variant] = []
    groups: list[list[Saved]] = []
    for result, whole in zip(results, every_variant, strict=True):
        variant = {key: whole[key] for key in whole if key.name not in ignored}
        if variant not in variants:
            variants.append(variant)
            groups.append([])
        groups[variants.index(variant)].append(result)

    for members in groups:
        check_seeds_differ(members)
    return dict(zip(labels_of(variants), groups, strict=True))


def check_seeds_differ(members: list[Saved]) -> None:
    first_with: dict[tuple[int | None, ...], Saved] = {}
    for result in members:
        seeds = tuple(record.seed for record in result.provenance.training)
        first = first_with.setdefault(seeds, result)
        if first is not result:
            cause = f"{first.path} and {result.path} have the same flags and the same seed"
            raise UserError(f"{cause}; leave one out.")


def variant_of(result: Saved) -> Variant:
    provenance = result.provenance
    last = provenance.training[-1]
    shared = shared_settings(last)
    variant = {Key(SHARED, name): setting for name, setting in shared.items()}

    # From the last stage back. With --init-from, a stage may have come more than once.
    times_seen: Counter[str] = Counter()
    stages: list[tuple[str, Record]] = []
    for record in reversed(provenance.training):
        earlier = "earlier " * times_seen[record.stage]
        times_seen[record.stage] += 1
        stages.insert(0, (earlier, record))

    for earlier, record in stages:
        for name, value in (record.described or {}).items():
            if value is not None:
                variant[Key(f"{earlier}describe.py", name)] = Setting(value, flag(name, value))
        for name, setting in own_settings(record, shared).items():
            variant[Key(f"{earlier}{record.stage}.py", name)] = setting

    for name, setting in evaluation_settings(result).items():
        variant[Key("evaluate.py", name)] = setting

    # The same sentences may come with other clips, such as features.
    data = shared.get("data", Setting(None, data_flag(provenance.data)))
    variant[Key(SHARED, "data")] = Setting((data.value, provenance.clips_checksum), data.text)
    return variant


def shared_settings(record: Record) -> dict[str, Setting]:
    """Those that a stage hands down to the next."""
    if record.weights is not None:
        return {"weights": Setting(record.weights, f"weights {record.weights:08x}")}

    settings = as_settings(record.network)
    settings["lm"] = Setting(record.lm_checksum, flag("lm", record.lm))
    settings["data"] = Setting(record.clips_checksum, data_flag(str(record.data)))
    commit = record.commit or ""
    code = "edited code" if commit.endswith("-dirty") else "code"
    settings["code"] = Setting(record.code_checksum, f"{code} {commit[:7]}".strip())
    return settings


def own_settings(record: Record, shared: dict[str, Setting]) -> dict[str, Setting]:
    """A stage's flags, and any shared setting that differs from the last stage's."""
    settings = {"stage": Setting(record.stage, "")}  # that it was run at all
    for name, setting in shared_settings(record).items():
        if shared.get(name) != setting:
            settings[name] = setting
    for name in shared.keys() - shared_settings(record).keys():
        if record.weights is None:
            settings[name] = Setting(None, f"without {shared[name].text}")
    settings |= as_settings(record.flags)

    if record.is_last:
        settings["checkpoint"] = Setting("last", "(its last weights)")
    if record.epochs_done is not None:
        done = record.epochs_done
        settings["unfinished"] = Setting(done, f"(stopped after epoch {done})")
    return settings


def evaluation_settings(result: Saved) -> dict[str, Setting]:
    provenance = result.provenance
    last = provenance.training[-1]
    usual = {
        "beams": TranslationOptions.beams,
        "max_new_tokens": TranslationOptions.max_new_tokens,
        "fit": last.network.get("fit", "height"),
    }
    values = {name: getattr(provenance, name) for name in usual}
    settings = as_settings({name: values[name] for name in usual if values[name] != usual[name]})

    if last.code_checksum not in (None, provenance.code_checksum):
        settings["code"] = Setting(provenance.code_checksum, "(with other code than in training)")
    return settings


def as_settings(flags: dict[str, object]) -> dict[str, Setting]:
    return {name: Setting(value, flag(name, value)) for name, value in flags.items()}


def data_flag(path: str) -> str:
    return flag("data", PurePath(path).name)


def labels_of(variants: list[Variant]) -> list[str]:
    """A row's label has each of its settings that another row with that command does not share."""
    labels = []
    for variant in variants:
        words = defaultdict(list)
        for key, setting in variant.items():
            rivals = [other.get(key) for other in variants if has_command(other, key.command)]
            others = [rival for rival in rivals if rival != setting]
            if any(rival and rival.text == setting.text for rival in others):
                checksum = zlib.crc32(repr(setting.value).encode())
                words[key.command].append(f"{setting.text} ({checksum:08x})")
            elif others:
                words[key.command].append(setting.text)

        parts = [" ".join([command, *texts]).strip() for command, texts in words.items()]
        labels.append("; ".join(parts) or PLAIN_LABEL)

    # Rows that differ only in which stages came before them would otherwise look alike.
    for label, count in Counter(labels).items():
        for i, variant in enumerate(variants):
            if count > 1 and labels[i] == label:
                commands = dict.fromkeys(key.command for key in variant if key.command)
                labels[i] = f"{label} (from {', '.join(commands)})"
    return labels


def has_command(variant: Variant, command: str) -> bool:
    """Whether that command was part of the run. Every run was evaluated."""
    return command == "evaluate.py" or any(key.command == command for key in variant)
