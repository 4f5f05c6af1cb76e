"""sacreBLEU's chrF, from counts that can be added up, as the bootstrap needs.

chrF is the F-measure of character n-grams, without spaces. Recall weighs more than precision.
"""

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import CHRF
from sacrebleu.metrics.helpers import extract_all_char_ngrams

from support.scoring.text import normalise


def signature() -> str:
    return str(CHRF(references=[[""]]).get_signature())


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """For each n from 1 to 6: the n-grams written, wanted and matching. (sentences, 18)"""
    rows = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        all_written = extract_all_char_ngrams(normalise(hypothesis), CHRF.CHAR_ORDER)
        all_wanted = extract_all_char_ngrams(normalise(reference), CHRF.CHAR_ORDER)
        row = []
        for written, wanted in zip(all_written, all_wanted, strict=True):
            if not wanted:  # where the reference is too short for this n, sacreBLEU counts nothing
                written.clear()
            row += [written.total(), wanted.total(), (written & wanted).total()]
        rows.append(row)
    return np.array(rows)


def score(total: np.ndarray) -> float:
    """From 0 to 100, for the sum of a corpus's rows of `sentence_counts`."""
    precisions = []
    recalls = []
    for written, wanted, matching in total.reshape(-1, 3).tolist():
        if written and wanted:
            precisions.append(matching / written)
            recalls.append(matching / wanted)
    if not any(precisions):
        return 0.0

    precision = sum(precisions) / len(precisions)
    recall = sum(recalls) / len(recalls)
    weight = CHRF.BETA**2
    return 100 * (1 + weight) * precision * recall / (weight * precision + recall)


def of_corpus(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    return score(sentence_counts(hypotheses, references).sum(axis=0))
