"""What stage 1's dev pass tells, besides its loss. docs/running.md says how to read each figure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from support import ranks

PICTURE_FILE = "similarity.json"


class Features(NamedTuple):
    """What stage 1 computes on the way to its losses."""

    M_tilde: Tensor  # (B, C')
    L_tilde: Tensor  # (B, C')
    D_hat: Tensor | None  # (N, C̄)


@dataclass(frozen=True)
class Picture:
    """For the report: the cosines of Eq. (5) in the first dev batch."""

    texts: list[str]
    cosines: list[list[float]]


@dataclass(frozen=True)
class MapperSums:
    """Sums over a batch's frames."""

    frames: int
    squared_error: float  # Σ‖D̂ - D‖²
    squared_norm: float  # Σ‖D‖²
    total: Tensor  # ΣD, (C̄,)


@dataclass(frozen=True)
class BatchSummary:
    loss: float
    texts: list[str]
    M_tilde: Tensor
    L_tilde: Tensor
    mapper: MapperSums | None


class DevScores(NamedTuple):
    scores: dict[str, float]
    picture: Picture


def summarise(loss: Tensor, features: Features, D: Tensor | None, texts: list[str]) -> BatchSummary:
    """The little that is needed of one batch, on the CPU."""
    mapper = None
    if features.D_hat is not None and D is not None:
        D = D.double()
        mapper = MapperSums(
            frames=len(D),
            squared_error=(features.D_hat - D).square().sum().item(),
            squared_norm=D.square().sum().item(),
            total=D.sum(dim=0).cpu(),
        )
    return BatchSummary(loss.item(), texts, features.M_tilde.cpu(), features.L_tilde.cpu(), mapper)


def combine(mine: list[BatchSummary], similarity: Callable[[Tensor, Tensor], Tensor]) -> DevScores:
    """The scores of the whole split, from every rank's batches. `similarity` is pretrain.py's."""
    batches = ranks.collect(mine)
    texts = [text for batch in batches for text in batch.texts]
    total_loss = sum(batch.loss * len(batch.texts) for batch in batches)
    scores = {"dev_loss": total_loss / len(texts)}

    # Each clip looks for its sentence among all those of the split, and not only of its batch.
    L_tilde = torch.cat([batch.L_tilde for batch in batches])
    right = 0
    for batch in batches:
        nearest = similarity(batch.M_tilde, L_tilde).argmax(dim=1).tolist()
        right += sum(texts[k] == text for k, text in zip(nearest, batch.texts, strict=True))
    scores["dev_accuracy"] = right / len(texts)

    mapper_sums = [batch.mapper for batch in batches if batch.mapper is not None]
    if mapper_sums:
        scores["dev_dm_explained"] = variance_explained(mapper_sums)

    first = batches[0]
    cosines = similarity(first.M_tilde, first.L_tilde)
    return DevScores(scores, Picture(first.texts, cosines.tolist()))


def variance_explained(batches: list[MapperSums]) -> float:
    """1 - Σ‖D̂ - D‖² / Σ‖mean D - D‖². It is 0 for a mapper that only predicts the mean."""
    frames = sum(batch.frames for batch in batches)
    squared_error = sum(batch.squared_error for batch in batches)
    squared_norm = sum(batch.squared_norm for batch in batches)
    total = torch.stack([batch.total for batch in batches]).sum(dim=0)

    # Σ‖mean D - D‖² = Σ‖D‖² - ‖ΣD‖² / frames
    spread = squared_norm - total.square().sum().item() / frames
    return 1 - squared_error / max(spread, 1e-6)
