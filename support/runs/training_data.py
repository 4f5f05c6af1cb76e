"""Opening the data of a training run, and finding what it decides about the network."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from model import Config, NetworkOptions
from support import ranks
from support.console import LEADER, say
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.sources import Descriptions, check_encoder, encoder_of, open_descriptions
from support.errors import UserError
from support.language import Tokenizer, load_config
from support.options import fields_of
from support.reading.clips import FPS_IS_UNUSED, Clip
from support.reading.corpus import Corpus
from support.reading.opening import feature_width
from support.reading.overlaps import listed_twice
from support.reading.shapes import typical_aspect
from support.runs.checkpoint import read_header
from support.runs.extractor import Extractor
from support.runs.header import Settings
from support.runs.network import check_backbone
from support.runs.options import RunOptions
from support.runs.parent import Parent
from support.scoring.round_trip import check_round_trip


@dataclass(frozen=True)
class TrainingData:
    train: list[Clip]
    dev: list[Clip]
    descriptions: Descriptions | None
    corpus: Corpus
    extractor: Extractor | None  # the ψ_vis that made the clips, if they are from tools.extract
    encoder: str | None  # the ψ_de of these descriptions, or else of the parent's
    round_trip: float  # the BLEU-4 of the training sentences, through the tokenizer and back
    tokenizer_fingerprint: int
    lang: str
    config: Config  # the network's flags, and the settings that this data decides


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
    extractor = Extractor.of(Path(args.data)) if args.video else None

    # ImageNet's weights are not fetched only to be replaced by others.
    follows_stage_1 = parent is not None and not args.init_from
    if follows_stage_1 or args.is_resumed() or extractor is not None:
        options["imagenet"] = False
    load_config(args.lm)  # to refuse a model of another kind before any work

    corpus = Corpus(args)
    lang = corpus.lang
    if corpus.manifest is not None and corpus.manifest.limit:
        say(f"This is a trial: {args.data} was extracted with --limit {corpus.manifest.limit}.")
    clips = corpus.clips(["train", "dev"])
    train = [clip for clip in clips if clip.split == "train"]
    dev = [clip for clip in clips if clip.split == "dev"]
    if len(train) < args.batch_size:
        raise UserError(f"{len(train)} training clips are less than one batch; lower --batch-size.")

    # Features from elsewhere have no ψ_vis behind them, so the network gets none.
    are_features = feature_width(clips) is not None
    own_width = feature_width(clips[:1]) if args.video and extractor is None else None
    if own_width and parent is None and args.backbone != Config.backbone:
        raise UserError("the clips are features already, so leave out --backbone.")
    check_backbone(Config(**options, feature_width=own_width))
    if parent is not None and follows_stage_1:
        check_stage_1_reads(parent, args, own_width, extractor)

    if args.fps and all(clip.is_video for clip in clips):
        say(FPS_IS_UNUSED)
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
        aspect = extractor.header.settings["aspect"] if extractor else None
        if not are_features:
            aspect = typical_aspect(corpus.all_entries("train"))  # as describe.py finds it
        if parent is not None:
            mention_new_footage(parent.checkpoint.header.settings, frame_rate, aspect)
    if frame_rate is None and not are_features:
        say(
            "The clips' frame rate is not known, so this model will resample no video; "
            "a new run can be given --fps."
        )

    descriptions = None
    width = Config.description_width
    encoder = parent.checkpoint.header.encoder if parent else None
    if with_descriptions:
        if are_features and corpus.manifest is None and not args.descriptions_from:
            advice = "add --no-descriptions, or give the authors' files with --descriptions-from"
            raise UserError(f"the clips are features, which cannot be described; {advice}.")
        descriptions = open_descriptions(corpus, args.descriptions_from)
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

    config = Config(
        **options,
        description_width=width,
        frame_rate=frame_rate,
        aspect=aspect,
        feature_width=own_width,
    )
    return TrainingData(
        train=train,
        dev=dev,
        descriptions=descriptions,
        corpus=corpus,
        extractor=extractor,
        encoder=encoder,
        round_trip=round_trip,
        tokenizer_fingerprint=tokenizer.fingerprint(),
        lang=lang,
        config=config,
    )


def check_stage_1_reads(
    parent: Parent, args: RunOptions, own_width: int | None, extractor: Extractor | None
) -> None:
    """Stage 1's mapper and adapter know only the V that they were trained on."""
    stage_1 = parent.checkpoint
    settings = stage_1.header.settings
    if settings.get("feature_width") != own_width:
        cause = f"{stage_1.path} was trained on another kind of clips than those in {args.data}"
        raise UserError(f"{cause}; run pretrain.py on these.")
    if extractor is not None and not extractor.is_in(stage_1.tensors, settings):
        cause = f"the features in {args.data} are not from the ψ_vis of {stage_1.path}"
        raise UserError(f"{cause}; run pretrain.py on them, or extract with that --checkpoint.")


def typical_rate(clips: list[Clip]) -> float | None:
    """The median frame rate. None if that of most clips is unknown."""
    return statistics.median_low(clip.fps or 0 for clip in clips) or None


def mention_new_footage(settings: Settings, frame_rate: float | None, aspect: float | None) -> None:
    """After --init-from, the new clips decide both, and the weights must get used to them."""
    changes = [
        ("frame rate", settings.get("frame_rate"), frame_rate),
        ("width over height", settings.get("aspect"), aspect),
    ]
    for name, old, new in changes:
        if old and new and not math.isclose(old, new, rel_tol=0.02):
            say(f"The checkpoint's clips had a {name} of {old:.3g}; this run's have {new:.3g}.")
