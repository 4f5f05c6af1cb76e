"""Whether two systems differ by more than the luck of their seeds and of the test sentences."""

import functools
from dataclasses import dataclass

import numpy as np

DRAWS = 200_000  # of Student's t, to stand for its quantiles


@dataclass(frozen=True)
class Runs:
    """One score of a system, for each of its seeds."""

    scores: np.ndarray  # (seeds,)
    resampled: np.ndarray  # (seeds, corpora), on bootstrap corpora that all systems share


@functools.cache
def quantiles_of_t(degrees_of_freedom: int) -> np.ndarray:
    """Those of |t|, in rising order."""
    draws = np.random.default_rng(0).standard_t(degrees_of_freedom, DRAWS)
    return np.sort(np.abs(draws))


def p_value(ours: Runs, theirs: Runs, sentences: int) -> float | None:
    """Two-sided, for the difference of the two means. None if a system has only one seed.

    That difference has three sources of noise: our seeds, their seeds, and the sentences. At any
    level of confidence, each source gives a margin, which is its standard error times its own t.
    The test adds the squares of the margins (Banerjee, 1961). That holds its level with any
    number of seeds, however unequal the three sources are.
    """
    seeds = [len(ours.scores), len(theirs.scores)]
    if min(*seeds, sentences) < 2:
        return None

    differences = ours.resampled.mean(axis=0) - theirs.resampled.mean(axis=0)
    variance = differences.var(ddof=1) * sentences / (sentences - 1)  # a bootstrap's is too small
    squared_margins = variance * quantiles_of_t(sentences - 1) ** 2
    for runs, count in zip((ours, theirs), seeds, strict=True):
        variance_of_mean = runs.scores.var(ddof=1) / count
        squared_margins += variance_of_mean * quantiles_of_t(count - 1) ** 2

    # p is the significance level at which the whole margin just equals the difference.
    observed = abs(ours.scores.mean() - theirs.scores.mean())
    is_covered = np.sqrt(squared_margins) >= observed - 1e-9  # allowing for rounding
    return (1 + int(is_covered.sum())) / (1 + DRAWS)
