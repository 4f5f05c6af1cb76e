"""How sure a score is: bootstrap intervals, and a paired permutation test.

Each function takes a row of counts for each sentence, and `metrics`, which turns a sum of such
rows into scores. Both come from evaluate.py.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Metrics = Callable[[np.ndarray], dict[str, float]]
Interval = list[float]  # its two ends

SAMPLES = 1000


@dataclass(frozen=True)
class Difference:
    """One score of ours, against that of another system."""

    other: float  # their score
    difference: float  # ours less theirs
    interval: Interval  # of the difference
    p: float


def resampled(counts: np.ndarray, metrics: Metrics) -> dict[str, np.ndarray]:
    """Each score, on SAMPLES corpora that are drawn from the sentences with replacement."""
    rng = np.random.default_rng(0)  # a fixed seed, so that two systems get the same corpora
    sentences = len(counts)
    samples = defaultdict(list)
    for _ in range(SAMPLES):
        drawn = rng.integers(sentences, size=sentences)
        times_drawn = np.bincount(drawn, minlength=sentences)
        for name, score in metrics(times_drawn @ counts).items():
            samples[name].append(score)
    return {name: np.array(scores) for name, scores in samples.items()}


def middle_95(samples: np.ndarray) -> Interval:
    return np.percentile(samples, [2.5, 97.5]).tolist()


def intervals(counts: np.ndarray, metrics: Metrics) -> dict[str, Interval]:
    return {name: middle_95(samples) for name, samples in resampled(counts, metrics).items()}


def p_values(ours: np.ndarray, theirs: np.ndarray, metrics: Metrics) -> dict[str, float]:
    """For each score, a two-sided test that is valid for any number of sentences.

    p is how often the systems differ at least as much, when the two translations of each sentence
    are swapped at random.
    """
    our_total = ours.sum(axis=0)
    their_total = theirs.sum(axis=0)
    our_scores = metrics(our_total)
    their_scores = metrics(their_total)
    observed = {name: abs(our_scores[name] - their_scores[name]) for name in our_scores}

    rng = np.random.default_rng(0)
    gain_by_swapping = theirs - ours
    as_large = dict.fromkeys(observed, 0)
    for _ in range(SAMPLES):
        is_swapped = rng.integers(2, size=len(ours))
        moved = is_swapped @ gain_by_swapping
        first = metrics(our_total + moved)
        second = metrics(their_total - moved)
        for name in observed:
            if abs(first[name] - second[name]) >= observed[name] - 1e-9:  # allowing for rounding
                as_large[name] += 1

    # The corpora as they are count as one more trial, so that p is never zero.
    return {name: (1 + count) / (1 + SAMPLES) for name, count in as_large.items()}


def compare(ours: np.ndarray, theirs: np.ndarray, metrics: Metrics) -> dict[str, Difference]:
    our_scores = metrics(ours.sum(axis=0))
    their_scores = metrics(theirs.sum(axis=0))
    our_samples = resampled(ours, metrics)
    their_samples = resampled(theirs, metrics)
    p = p_values(ours, theirs, metrics)

    differences = {}
    for name in our_scores:
        differences[name] = Difference(
            other=their_scores[name],
            difference=our_scores[name] - their_scores[name],
            interval=middle_95(our_samples[name] - their_samples[name]),
            p=p[name],
        )
    return differences
