"""Two ways to start stage 1 that are not in the paper: --init-from and --start-at-mean."""

import numpy as np
import torch
from torch import nn

from model import MMSLT
from support.console import say
from support.descriptions.sources import Descriptions
from support.reading.clips import Clip
from support.runs.options import RunOptions
from support.runs.parent import Parent
from support.runs.training_data import TrainingData

CLIPS_SAMPLED = 256  # for the mean


def warm_start(
    model: MMSLT, args: RunOptions, data: TrainingData, parent: Parent | None, start_at_mean: bool
) -> None:
    if args.is_resumed():  # its own weights will replace these
        return
    if parent is not None:
        parent.load_into(model, data.encoder, data.extractor)
    if not start_at_mean:
        return
    if model.psi_dm is None or data.descriptions is None:
        say("This run has no mapper, so --start-at-mean does nothing.")
    elif parent is not None and "psi_dm" in parent.taken:
        say("The mapper keeps its trained weights: --start-at-mean is only for a new one.")
    else:
        predict_constant(model.psi_dm, mean_feature(data.train, data.descriptions))


def mean_feature(clips: list[Clip], descriptions: Descriptions) -> np.ndarray:
    """BERT's [CLS] feature is nearly all mean, and a mapper would take many steps to learn that."""
    interval = len(clips) // CLIPS_SAMPLED + 1
    clip_means = [descriptions.features(clip).mean(axis=0) for clip in clips[::interval]]
    return np.mean(clip_means, axis=0)


@torch.no_grad()
def predict_constant(mapper: nn.Sequential, value: np.ndarray) -> None:
    last_layer = mapper[-1]
    assert isinstance(last_layer, nn.Linear)
    last_layer.weight.zero_()
    last_layer.bias.copy_(torch.from_numpy(value))
