"""Opening the data of a training run, and finding what it decides about the network."""

import statistics
from dataclasses import dataclass

from model import Config, NetworkOptions
from support import ranks
from support.console import LEADER, say
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.sources import Descriptions, check_encoder, encoder_of, open_descriptions
from support.errors import UserError
from support.language import Tokenizer, load_config
from support.options import fields_of
from support.reading.clips import Clip
from support.reading.corpus import Corpus
from support.reading.overlaps import listed_twice
from support.reading.shapes import typical_aspect
from support.runs.checkpoint import read_header
from support.runs.network import check_backbone
from support.runs.options import RunOptions
from support.runs.parent import Parent
from support.scoring.round_trip import check_round_trip


@dataclass(frozen=True)
class TrainingData:
    train: list[Clip]
    dev: list[Clip]
    descriptions: Descriptions | None
    encoder: str | None  # the ψ_de of these descriptions, or else of the parent's
    round_trip: float  # the BLEU-4 of the training sentences, through the tokenizer and back
    lang: str
    fps: float | None  # of its folders of frames
    config: Config  # the network's flags, and the three settings that this data decides


def open_training_data(
    args: RunOptions, parent: Parent | None, with_descriptions: bool
) -> TrainingData:
    """The first rank reads the data set, and every rank gets the result."""
    if args.batch_size % ranks.SIZE != 0:
        cause = f"{ranks.SIZE} ranks cannot divide it"
        raise UserError(f"--batch-size {args.batch_size} is global, and {cause}.")
    data = ranks.from_first(read(args, parent, with_descriptions) if LEADER else None)

    # Each rank opens the authors' files now, or every one of its workers would, in every epoch.
    if isinstance(data.descriptions, AuthorsDescriptions):
        data.descriptions.check(data.train + data.dev)
    return data


def read(args: RunOptions, parent: Parent | None, with_descriptions: bool) -> TrainingData:
    options = fields_of(NetworkOptions, vars(args))
    # ImageNet's weights are not fetched only to be replaced by those of stage 1, or of this run.
    follows_stage_1 = parent is not None and not args.init_from
    if follows_stage_1 or args.is_resumed():
        options["imagenet"] = False
    check_backbone(Config(**options))
    load_config(args.lm)  # to refuse a model of another kind before any work

    corpus = Corpus(args)
    lang = corpus.lang
    clips = corpus.clips(["train", "dev"])
    train = [clip for clip in clips if clip.split == "train"]
    dev = [clip for clip in clips if clip.split == "dev"]
    if len(train) < args.batch_size:
        raise UserError(f"{len(train)} training clips are less than one batch; lower --batch-size.")
    twice = listed_twice(clips)
    if twice:
        say(f"{len(twice)} clips are listed twice, such as {twice[0]}.")

    sentences = [clip.text for clip in train]
    tokenizer = Tokenizer(args.lm, lang)
    round_trip = check_round_trip(sentences, tokenizer, may_refuse=not args.is_resumed())

    if args.is_resumed():  # a run goes on as it began
        earlier = read_header(args.last_checkpoint()).settings
        frame_rate = earlier.get("frame_rate")
        aspect = earlier.get("aspect")
    else:
        frame_rate = typical_rate(train)
        aspect = typical_aspect(corpus.all_entries("train"))  # as describe.py finds it
    if frame_rate is None:
        say(
            "The clips' frame rate is not known, so this model will resample no video; "
            "a new run can be given --fps."
        )

    descriptions = None
    width = Config.description_width
    encoder = parent.checkpoint.header.encoder if parent else None
    if with_descriptions:
        descriptions = open_descriptions(args.descriptions_from, args.out)
        descriptions.check(clips)
        if follows_stage_1:
            check_encoder(descriptions, trained_with=encoder)
        encoder = encoder_of(descriptions)
        described_fit = descriptions.settings["fit"]
        if descriptions.settings["aspect"] and described_fit != args.fit:
            say(f"The descriptions are of frames with --fit {described_fit}, not {args.fit}.")
        width = descriptions.features(train[0]).shape[1]
    elif parent is not None:
        width = parent.checkpoint.header.settings.get("description_width", width)

    config = Config(**options, description_width=width, frame_rate=frame_rate, aspect=aspect)
    return TrainingData(train, dev, descriptions, encoder, round_trip, lang, corpus.fps, config)


def typical_rate(clips: list[Clip]) -> float | None:
    """The median frame rate. None if that of most clips is unknown."""
    return statistics.median_low(clip.fps or 0 for clip in clips) or None
