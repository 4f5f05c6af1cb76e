"""Run ψ_vis over a data set once, and write a data set of its features, which trains far faster.

    python -m tools.extract --data DIR --to FEATURES --descriptions-from runs/mmslt
    python pretrain.py --data FEATURES

That is not the paper's method: ψ_vis stays frozen, and there is no augmentation.
The same command resumes, and torchrun shares the clips among several GPUs.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from data import ClipDataset, load_batches
from model import Config, VisualEncoder
from support import cli, files, projection, ranks
from support.console import LEADER, progress, say
from support.descriptions.sources import Descriptions, find_descriptions
from support.errors import UserError
from support.options import DataOptions, Fit, flag, require_not_negative
from support.reading import manifest
from support.reading.clips import Clip
from support.reading.corpus import Corpus
from support.reading.shapes import typical_aspect
from support.runs import extractor
from support.runs.checkpoint import Checkpoint
from support.runs.feature_folder import FeatureFolder
from support.runs.network import check_backbone
from support.runs.settings import inherit_data
from support.runs.training_data import typical_rate
from support.speed.inference import chunked

MAX_FRAMES = 4092  # of a clip. mBART can translate no longer one.


@dataclass(frozen=True)
class Options(DataOptions):
    to: str = "features"
    """The folder to write."""
    out: str = DataOptions.out
    """A run's folder, where the checksums of the clips are kept."""
    limit: int | None = None
    """A trial on the first N clips of each split. The same command without it adds the rest."""
    backbone: str = Config.backbone
    """ψ_vis: one of torchvision's ResNets, or timm/NAME for any of timm's models."""
    imagenet: bool = True
    """Take its pre-trained weights."""
    image_size: int = Config.image_size
    """The side of the crop that ψ_vis sees."""
    fit: Fit = Config.fit
    """How to fit a clip of another shape than the training clips."""
    checkpoint: str | None = None
    """Take the trained ψ_vis of this checkpoint, in the place of the four flags above."""
    descriptions_from: str | None = None
    """A run with descriptions, or the authors' files. Without them, the features have no D."""
    workers: int | None = None
    """Loader processes for each rank. Otherwise it takes the spare cores beside a GPU."""

    def check(self) -> None:
        super().check()
        require_not_negative(self, "workers")
        if self.image_size < 32:
            raise UserError("--image-size must be at least 32.")


def settle(argv: list[str]) -> tuple[Options, Checkpoint | None]:
    """A checkpoint decides ψ_vis. It also supplies the flags for the data that were not typed."""
    args = cli.parse(Options, argv, __doc__)
    args.check()
    if not args.checkpoint:
        return args, None

    checkpoint = Checkpoint.read(args.checkpoint)
    settings = vars(Config()) | checkpoint.header.settings
    if not settings["video"] or settings["feature_width"]:
        raise UserError(f"{checkpoint.path} has no ψ_vis to extract features with.")

    typed = cli.typed_flags(argv)
    for name in extractor.FLAGS:
        if name in typed and getattr(args, name) != settings[name]:
            raise UserError(f"--checkpoint decides ψ_vis, so leave out {flag(name)}.")
    args = replace(args, **{name: settings[name] for name in extractor.FLAGS})

    # Its descriptions may be of other clips, so they are taken only if they are asked for.
    return inherit_data(args, typed, checkpoint, descriptions=False), checkpoint


def open_clips(corpus: Corpus) -> list[Clip]:
    clips = []
    for split in corpus.splits:
        clips += corpus.clips([split], scored=split == "test")
    for clip in clips:
        if clip.is_features:
            raise UserError(f"{clip.path} holds features already; give --data the videos.")
    return clips


def config_for(
    args: Options, corpus: Corpus, clips: list[Clip], checkpoint: Checkpoint | None
) -> Config:
    """The clips are brought to the rate and shape of the checkpoint's, or else of the training."""
    first_split = corpus.splits[0]
    settings = checkpoint.header.settings if checkpoint else {}
    if "aspect" in settings:
        frame_rate = settings["frame_rate"]
        aspect = settings["aspect"]
    else:
        frame_rate = typical_rate([clip for clip in clips if clip.split == first_split])
        aspect = typical_aspect(corpus.all_entries(first_split))

    for clip in clips:
        if len(clip.at_rate(frame_rate)) > MAX_FRAMES:
            raise clip.error(f"{clip.name} has over {MAX_FRAMES} frames; cut it into sentences.")
    flags = {name: getattr(args, name) for name in extractor.FLAGS}
    return Config(**flags, frame_rate=frame_rate, aspect=aspect)


def described_clips(descriptions: Descriptions, clips: list[Clip]) -> list[Clip]:
    """The test split need not be described: only the ablations without a mapper read its D."""
    needed = [clip for clip in clips if clip.split != "test"]
    descriptions.check(needed)
    try:
        descriptions.check([clip for clip in clips if clip.split == "test"])
    except UserError:
        say("The test split gets no descriptions. Only the ablations without a mapper need them.")
        return needed
    return clips


def load_psi_vis(config: Config, checkpoint: Checkpoint | None) -> VisualEncoder:
    torch.manual_seed(0)  # so that --no-imagenet gives every rank the same weights
    if checkpoint is not None:
        config = replace(config, imagenet=False)
    check_backbone(config)
    psi_vis = VisualEncoder(config)
    if checkpoint is None:
        return psi_vis

    try:
        network = nn.ModuleDict({"psi_vis": psi_vis})
        network.load_state_dict(extractor.visual_tensors(checkpoint.tensors))
    except RuntimeError:
        raise UserError(f"{checkpoint.path} has another ψ_vis than {config.backbone}.") from None
    return psi_vis


@torch.no_grad()
def extract(
    psi_vis: VisualEncoder, config: Config, clips: list[Clip], folder: FeatureFolder, args: Options
) -> None:
    """Eq. (1)'s V for each clip, from the frames as translation loads them."""
    chunked(psi_vis)
    psi_vis.to(ranks.device()).eval()

    groups = [[i] for i in range(len(clips))]
    batches = load_batches(ClipDataset(clips, config), groups, args.workers)
    for clip, batch in zip(progress(clips, "extracting", unit="clip"), batches, strict=True):
        V = psi_vis(batch.frames)
        folder.add_V(clip, V.cpu().numpy())


@cli.command
def main(argv: list[str]) -> None:
    args, checkpoint = settle(argv)
    ranks.start()
    corpus = Corpus(args)
    lang = corpus.lang

    # The first rank reads the data set, and every rank gets the result.
    clips = ranks.from_first(open_clips(corpus) if LEADER else None)
    config = ranks.from_first(config_for(args, corpus, clips, checkpoint) if LEADER else None)
    descriptions = None
    described = []
    if args.descriptions_from and LEADER:
        descriptions = find_descriptions(Path(args.descriptions_from))
        described = described_clips(descriptions, clips)

    psi_vis = load_psi_vis(config, checkpoint)
    folder = FeatureFolder(Path(args.to), config)
    with ExitStack() as stack:
        if LEADER:
            folder.check_is_free()
            stack.enter_context(files.lock(folder.path))
            folder.start(psi_vis, checkpoint, clips)
        missing = ranks.from_first(folder.without_V(clips) if LEADER else None)

        started = time.monotonic()
        if ranks.share(missing):
            extract(psi_vis, config, list(ranks.share(missing)), folder, args)
        ranks.from_each(None)  # wait until every rank has written its share
        seconds = time.monotonic() - started

        if LEADER:
            if descriptions is not None:
                folder.add_descriptions(descriptions, described)
            folder.finish(corpus, lang, clips)
    ranks.wait_for_first()

    megabytes = projection.bytes_in(folder.path) / 1e6
    say(
        f"{folder.path} has {len(clips)} clips, {len(missing)} of them new, in {megabytes:,.0f} MB."
    )
    if LEADER and folder.descriptions is None:
        say("It has no descriptions: add --descriptions-from, or train with --no-descriptions.")
    if args.limit:  # which a trial's checkpoint hands down
        say(f"This is a trial, on only the first {args.limit} clips of each split.")
    if args.limit and missing:
        fixed_bytes = (folder.path / manifest.PSI_VIS_FILE).stat().st_size
        cost = projection.Cost(seconds, projection.bytes_in(folder.path) - fixed_bytes)
        projection.tell_for_one_pass(corpus, corpus.splits, missing, cost, clips, fixed_bytes)


if __name__ == "__main__":
    main()
