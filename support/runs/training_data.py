"""Opening the data of a training run, and finding what it decides about the network."""

import statistics
from dataclasses import dataclass

from model import Config, NetworkOptions
from support import ranks
from support.console import LEADER, say
from support.descriptions.sources import Descriptions, open_descriptions
from support.errors import UserError
from support.options import fields_of
from support.reading.clips import Clip, read_frames
from support.reading.corpus import Corpus, repeats
from support.reading.shapes import shape_of
from support.runs.checkpoint import read_header
from support.runs.network import check_backbone
from support.runs.options import RunOptions
from support.runs.parent import Parent

SHAPES_SAMPLED = 32  # clips, to find the typical shape


@dataclass(frozen=True)
class TrainingData:
    train: list[Clip]
    dev: list[Clip]
    descriptions: Descriptions | None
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
    data = read(args, parent, with_descriptions) if LEADER else None
    return ranks.from_first(data)


def read(args: RunOptions, parent: Parent | None, with_descriptions: bool) -> TrainingData:
    options = fields_of(NetworkOptions, vars(args))
    # ImageNet's weights are not fetched only to be replaced by those of stage 1, or of this run.
    follows_stage_1 = parent is not None and not args.init_from
    if follows_stage_1 or args.is_resumed():
        options["imagenet"] = False
    check_backbone(Config(**options))

    corpus = Corpus(args)
    lang = corpus.lang
    clips = corpus.clips(["train", "dev"])
    train = [clip for clip in clips if clip.split == "train"]
    dev = [clip for clip in clips if clip.split == "dev"]
    if len(train) < args.batch_size:
        raise UserError(f"{len(train)} training clips are less than one batch; lower --batch-size.")
    twice = repeats(clips)
    if twice:
        say(f"{len(twice)} clips are listed twice, such as {twice[0]}.")

    if args.is_resumed():  # a run goes on as it began
        earlier = read_header(args.last_checkpoint()).settings
        frame_rate = earlier.get("frame_rate")
        aspect = earlier.get("aspect")
    else:
        frame_rate = typical_rate(train)
        aspect = typical_aspect(train)
    if frame_rate is None:
        say(
            "The clips' frame rate is not known, so this model will resample no video; "
            "a new run can be given --fps."
        )

    descriptions = None
    width = Config.description_width
    if with_descriptions:
        descriptions = open_descriptions(args.descriptions_from, args.out)
        descriptions.check(clips)
        width = descriptions.features(train[0]).shape[1]
    elif parent is not None:
        width = parent.checkpoint.header.settings.get("description_width", width)

    config = Config(**options, description_width=width, frame_rate=frame_rate, aspect=aspect)
    return TrainingData(train, dev, descriptions, lang, corpus.fps, config)


def typical_rate(clips: list[Clip]) -> float | None:
    """The median frame rate. None if that of most clips is unknown."""
    return statistics.median_low(clip.fps or 0 for clip in clips) or None


def typical_aspect(clips: list[Clip]) -> float:
    """The median width over height, in a sample of the clips."""
    interval = len(clips) // SHAPES_SAMPLED + 1
    aspects = []
    for clip in clips[::interval]:
        [frame] = read_frames(clip, [0])
        shape = shape_of(frame)
        aspects.append(shape.width / shape.height)
    return statistics.median_low(aspects)
