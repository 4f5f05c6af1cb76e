"""How sure a score is, by resampling the sentences. `counts` has a row a sentence; `metrics` scores a sum of rows."""

from collections.abc import Callable

import numpy as np

Metrics = Callable[[np.ndarray], dict[str, float]]
SAMPLES = 1000


def resample(counts: np.ndarray, metrics: Metrics) -> dict[str, np.ndarray]:
    """Each score on SAMPLES resampled corpora. The seed is fixed, so two systems get the same corpora."""
    rng, n = np.random.default_rng(0), len(counts)
    scores = [metrics(np.bincount(rng.integers(n, size=n), minlength=n) @ counts) for _ in range(SAMPLES)]
    return {key: np.array([score[key] for score in scores]) for key in scores[0]}


def intervals(counts: np.ndarray, metrics: Metrics) -> dict[str, list[float]]:
    return {key: np.percentile(scores, [2.5, 97.5]).tolist() for key, scores in resample(counts, metrics).items()}


def compare(ours: np.ndarray, theirs: np.ndarray, metrics: Metrics) -> dict[str, dict]:
    """A two-sided paired bootstrap test: p is how often chance alone moves the difference as far as it is from zero."""
    a, b = metrics(ours.sum(0)), metrics(theirs.sum(0))
    samples_a, samples_b = resample(ours, metrics), resample(theirs, metrics)
    found = {}
    for key in a:
        difference, samples = a[key] - b[key], samples_a[key] - samples_b[key]
        p = (1 + (np.abs(samples - difference) >= abs(difference)).sum()) / (1 + SAMPLES)
        interval = np.percentile(samples, [2.5, 97.5]).tolist()
        found[key] = {"other": b[key], "difference": difference, "interval": interval, "p": float(p)}
    return found
