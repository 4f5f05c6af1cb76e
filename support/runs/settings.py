"""Settling a command's options, once, before its work.

A flag on the command line wins. Then comes the setting of the checkpoint that the command starts
from, and last the default. To type a flag with the value that it has anyway changes nothing.
"""

import os
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from model import NetworkOptions
from support import cli, files
from support.console import say
from support.errors import UserError
from support.options import DataOptions, TranslationOptions, flag
from support.reading.annotations import parse_columns
from support.runs import extractor
from support.runs.checkpoint import PATHS, Checkpoint
from support.runs.extractor import Extractor
from support.runs.network import check_lm_is_there
from support.runs.options import RunOptions, Stage2Options
from support.runs.parent import Parent

NETWORK = [field.name for field in fields(NetworkOptions)]
DATA = ["data", "frames", "columns", "fps", "lang", "descriptions_from", "limit"]


def settle_stage_1[Args: RunOptions](
    options: type[Args], argv: list[str], doc: str | None
) -> tuple[Args, Parent | None]:
    """The options of pretrain.py, and the checkpoint of --init-from, if that is given."""
    args = cli.parse(options, argv, doc)
    typed = cli.typed_flags(argv)
    if args.init_from:
        return settle_warm_start(args, typed)
    args = inherit_extraction(args, typed)
    args.check()
    return args, None


def settle_stage_2[Args: Stage2Options](
    options: type[Args], argv: list[str], doc: str | None
) -> tuple[Args, Parent | None]:
    """The options of finetune.py, and the checkpoint that it starts from, if any."""
    args = cli.parse(options, argv, doc)
    typed = cli.typed_flags(argv)
    if args.descriptions_from and not os.path.exists(args.descriptions_from):
        raise UserError(f"{args.descriptions_from} is missing.")  # a mapper would not notice
    if args.init_from:
        stage_1 = args.folder("pretrain")
        if stage_1.exists() and Path(args.init_from).resolve().parent != stage_1.resolve():
            say(f"With --init-from, the stage 1 in {stage_1} is not used.")
        return settle_warm_start(args, typed)
    if args.from_scratch:
        args = inherit_extraction(args, typed)
        args.check()
        return args, None

    checkpoint = read_stage_1(args)
    args = inherit_network(args, typed, checkpoint)
    args = inherit(args, typed, checkpoint.header.settings, ["seed", "skip_bad_clips"])
    args = inherit_data(args, typed, checkpoint)
    args = inherit_extraction(args, typed)
    args.check()
    return args, Parent(checkpoint, args)


def settle_warm_start[Args: RunOptions](args: Args, typed: set[str]) -> tuple[Args, Parent]:
    """--init-from hands down its network, and nothing about its data."""
    if args.is_resumed() and not os.path.exists(str(args.init_from)):
        advice = f"go on without it, with --init-from {args.last_checkpoint()}"
        raise UserError(f"{args.init_from} is missing; {advice}.")
    checkpoint = Checkpoint.read(str(args.init_from))
    args = inherit_network(args, typed, checkpoint)
    if "descriptions_from" in typed and "descriptions" not in typed and not args.descriptions:
        cause = f"{checkpoint.path} was trained with --no-descriptions, which this run inherits"
        raise UserError(f"{cause}; add --descriptions, or leave out --descriptions-from.")

    inherited = args
    args = inherit_extraction(args, typed)
    for name in extractor.FLAGS:
        old, new = getattr(inherited, name), getattr(args, name)
        if new != old and name != "imagenet":  # which says only how a ψ_vis began
            say(f"The features have {flag(name, new)}, and the checkpoint had {old}.")
    args.check()
    return args, Parent(checkpoint, args)


def read_stage_1(args: Stage2Options) -> Checkpoint:
    """The checkpoint of --checkpoint, or else the best of a stage 1 that has finished."""
    if args.checkpoint:
        # Stage 2's own last checkpoint can stand in for a stage 1 that is gone.
        is_own = Path(args.checkpoint).resolve() == args.last_checkpoint().resolve()
        return Checkpoint.read(args.checkpoint, "finetune" if is_own else "pretrain")

    path = args.best_checkpoint("pretrain")
    checkpoint = Checkpoint.read(path, "pretrain")
    done = len(files.read_log(path.parent))
    due = checkpoint.header.settings["epochs"]
    if 0 < done < due:
        advice = f"finish it, or start from its best so far with --checkpoint {path}"
        raise UserError(f"stage 1 has done {done} of its {due} epochs; {advice}.")
    return checkpoint


def settle_evaluation[Args: TranslationOptions](
    args: Args, typed: set[str]
) -> tuple[Args, Checkpoint]:
    checkpoint = read_stage_2(args)
    mention_overrides(args, typed & {"fit"}, checkpoint.header.settings)
    return inherit_data(args, typed, checkpoint), checkpoint


def settle_translation[Args: TranslationOptions](
    args: Args, typed: set[str]
) -> tuple[Args, Checkpoint]:
    """The clips to translate count as other data than the checkpoint's."""
    checkpoint = read_stage_2(args)
    mention_overrides(args, typed & {"lang", "fit"}, checkpoint.header.settings)
    return inherit_for_other_data(args, typed, checkpoint, ["columns", "fps"]), checkpoint


def read_stage_2(args: TranslationOptions) -> Checkpoint:
    return Checkpoint.read(args.checkpoint or args.best_checkpoint("finetune"), "finetune")


def inherit_network[Args: RunOptions](args: Args, typed: set[str], checkpoint: Checkpoint) -> Args:
    if "lm" not in typed:
        check_lm_is_there(checkpoint)
    return inherit(args, typed, checkpoint.header.settings, NETWORK)


def inherit_extraction[Args: RunOptions](args: Args, typed: set[str]) -> Args:
    """tools.extract has settled the ψ_vis and the descriptions of its features."""
    found = Extractor.of(Path(args.data))
    if found is None:
        return args

    settled = {name: found.header.settings[name] for name in extractor.FLAGS}
    settled |= {"descriptions_from": None, "frames": None}
    for name, value in settled.items():
        if name in typed and getattr(args, name) != value:
            cause = f"{flag(name, getattr(args, name))} cannot change the features in {args.data}"
            raise UserError(f"{cause}; leave it out, or give it to tools.extract.")
    return replace(args, **settled)


def inherit_data[Args: DataOptions](
    args: Args, typed: set[str], checkpoint: Checkpoint, descriptions: bool = True
) -> Args:
    settings = checkpoint.header.settings
    names = [name for name in DATA if descriptions or name != "descriptions_from"]
    if "data" in typed and not is_same("data", args.data, settings.get("data")):
        names.remove("frames")  # other data has its own clips
        return inherit_for_other_data(args, typed, checkpoint, names)

    args = inherit(args, typed, settings, names)
    if args.columns == settings.get("columns"):
        # That run may have inherited them from one on other data, so the usual ones are tried too.
        args = replace(args, inherited=frozenset({"columns"}))
    return args


def inherit_for_other_data[Args: DataOptions](
    args: Args, typed: set[str], checkpoint: Checkpoint, names: list[str]
) -> Args:
    """What the checkpoint says of its own data is only a fallback for this."""
    settings = dict(checkpoint.header.settings)
    if settings.get("columns") and "columns" not in typed:
        # That its table's times were ignored, by "start=,end=", says nothing of another table's.
        columns = parse_columns(settings["columns"])
        settings["columns"] = ",".join(f"{role}={name}" for role, name in columns.items() if name)

    args = inherit(args, typed, settings, names)
    return replace(args, inherited=frozenset({"columns", "fps", "lang"} - typed))


def inherit[Args: DataOptions](
    args: Args, typed: set[str], settings: dict[str, Any], names: Collection[str]
) -> Args:
    """`args` with these of the settings, except for those that were typed. It names overrides."""
    mention_overrides(args, typed.intersection(names), settings)
    values = {name: settings[name] for name in names if name in settings and name not in typed}
    return replace(args, **values)


def mention_overrides(args: DataOptions, typed: set[str], settings: dict[str, Any]) -> None:
    for name in sorted(typed & settings.keys()):
        value = getattr(args, name)
        if not is_same(name, value, settings[name]):
            say(f"{flag(name, value)} overrides the checkpoint's {name} ({settings[name]}).")


def is_same(name: str, value: Any, stored: Any) -> bool:
    """Whether a flag has the checkpoint's value. There are many ways to write one folder."""
    if name in PATHS and value and stored:
        return os.path.realpath(value) == os.path.realpath(stored)
    return value == stored
