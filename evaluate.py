"""Sec. 5.1: BLEU-1 to BLEU-4 and ROUGE-L, in the paper's convention.

    python evaluate.py                          translate the test split, and score it
    python evaluate.py --hyp FILE --ref FILE    score two text files, with a sentence a line
    python evaluate.py --compare FILE           also test the difference from another system

Start reading at `score`, and then at `evaluate_checkpoint`. A hypothesis is the model's
translation of a clip, and the reference is the sentence that the data set gives for it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sacrebleu.metrics import BLEU

from support import cli
from support.options import EvaluationOptions
from support.scoring import chrf, significance
from support.scoring.results import Result, print_result
from support.scoring.sentences import read_files, read_other_system
from support.scoring.text import Convention, convention_for, with_period

BETA = 1.2  # of ROUGE-L's F-measure. The paper says F1, but the authors' code has this value.


@dataclass(frozen=True)
class Options(EvaluationOptions):
    """The flags for the data default to those that the checkpoint was trained with."""

    augmentation: bool = False
    """Show a clip before and after augmentation in the report."""
    tokenize: str | None = None
    """sacreBLEU's tokenizer. It is otherwise 13a, or char for a script without spaces."""
    json: bool = False
    """Print the results as JSON."""


def score(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The five scores of a corpus, each from 0 to 100."""
    convention = convention_for(references)  # by word, or for Chinese by character
    counts = sentence_counts(hypotheses, references, convention)
    return metrics(counts.sum(axis=0))


def sentence_counts(
    hypotheses: Sequence[str], references: Sequence[str], convention: Convention
) -> np.ndarray:
    """All that the scores need to know of each sentence: (sentences, 12).

    BLEU is not a mean over the sentences. It is computed once, from the sums of these counts.
    """
    convention.check_lengths(hypotheses, references)
    rows = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        ngrams = convention.count_ngrams(hypothesis, reference)  # by sacreBLEU
        rouge = rouge_l(convention.words(hypothesis), convention.words(reference))
        row = [
            *ngrams.counts,  # how many of the hypothesis's 1- to 4-grams the reference has too
            *ngrams.totals,  # how many 1- to 4-grams the hypothesis has in all
            ngrams.sys_len,  # the length of the hypothesis
            ngrams.ref_len,  # the length of the reference
            rouge,
            1,  # whose sum is the number of sentences
        ]
        rows.append(row)
    return np.array(rows)


def metrics(total: np.ndarray) -> dict[str, float]:
    """The five scores of a corpus, from the sum of its rows of `sentence_counts`."""
    matching = [round(count) for count in total[0:4]]
    ngrams = [round(count) for count in total[4:8]]
    hypothesis_length, reference_length, rouge_sum, sentences = total[8:].tolist()

    # BLEU-n is the geometric mean of the first n precisions, each `matching` / `ngrams`, times a
    # penalty if the hypotheses are shorter than the references.
    scores = {}
    for n in (1, 2, 3, 4):
        bleu = BLEU.compute_bleu(
            correct=matching[:n],
            total=ngrams[:n],
            sys_len=round(hypothesis_length),
            ref_len=round(reference_length),
            smooth_method="exp",  # sacreBLEU's default for a precision of zero
            max_ngram_order=n,
        )
        scores[f"bleu{n}"] = bleu.score

    scores["rouge_l"] = 100 * rouge_sum / sentences
    return scores


def rouge_l(hypothesis: list[str], reference: list[str]) -> float:
    """One sentence's ROUGE-L, from 0 to 1: the F-measure of the longest common subsequence."""
    # common[j] is the length of that subsequence for the hypothesis so far, and the first j words
    # of the reference. Each further word of the hypothesis gives a new list.
    common = [0] * (len(reference) + 1)
    for word in hypothesis:
        before = common
        common = [0]
        for j, reference_word in enumerate(reference):
            if word == reference_word:
                common.append(before[j] + 1)
            else:
                common.append(max(before[j + 1], common[j]))

    longest = common[-1]
    if longest == 0:
        return 0.0
    precision = longest / len(hypothesis)
    recall = longest / len(reference)
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def evaluate_checkpoint(args: Options, typed: set[str]) -> None:
    """Translate a split, score it, and write the files of OUT/eval."""
    # These load PyTorch, which takes seconds. Scoring two files does without them.
    from data import preview
    from support.scoring.evaluation import Evaluation
    from translate import Translator

    # Open the checkpoint and the split's clips. Flags that were not typed are the checkpoint's.
    evaluation = Evaluation(args, typed)
    args = evaluation.args
    references = evaluation.references.texts
    other = read_other_system(evaluation.references, args)
    convention = convention_for(references, args.tokenize)

    # Translate each clip by Sec. A's beam search: 8 beams, and a length penalty of 1.
    model, tokenizer = evaluation.load_network()
    translator = Translator(
        model, tokenizer, args.max_new_tokens, args.beams, args.batch_size, args.workers
    )
    hypotheses = translator.translate_split(evaluation.clips, evaluation.descriptions_for(model))

    # Score.
    result = full_result(hypotheses, references, other, convention, args.period, evaluation.lang)

    # Write the translations, the scores and the report.
    augment = functools.partial(preview, model.config) if args.augmentation else None
    result = evaluation.save(
        result, hypotheses, other, translator.notices, convention, rouge_l, augment
    )
    print_result(result, args.json)


def evaluate_files(args: Options) -> None:
    """Score the translations in --hyp against the references in --ref."""
    hypotheses, references = read_files(args)
    other = read_other_system(references, args)
    convention = convention_for(references.texts, args.tokenize)

    result = full_result(hypotheses, references.texts, other, convention, args.period, args.lang)
    print_result(result, args.json)


def full_result(
    hypotheses: list[str],
    references: list[str],
    other: list[str] | None,
    convention: Convention,
    period: bool,
    lang: str | None,
) -> Result:
    """What `score` gives and chrF, with 95% intervals, and a test against any `other` system."""
    if period:
        hypotheses = with_period(hypotheses)
        references = with_period(references)
        other = with_period(other) if other is not None else None

    counts = all_counts(hypotheses, references, convention)
    comparison = None
    if other is not None:
        other_counts = all_counts(other, references, convention)
        comparison = significance.compare(counts, other_counts, all_metrics)

    return Result(
        scores=all_metrics(counts.sum(axis=0)),
        intervals=significance.intervals(counts, all_metrics),
        comparison=comparison,
        sentences=len(references),
        lang=lang,
        signature=convention.signature,
        convention=convention.describe(period, BETA),
        period=period,
    )


def all_counts(hypotheses: list[str], references: list[str], convention: Convention) -> np.ndarray:
    """`sentence_counts`, and after them those for chrF, which the paper does not report."""
    counts = sentence_counts(hypotheses, references, convention)
    return np.hstack([counts, chrf.sentence_counts(hypotheses, references)])


def all_metrics(total: np.ndarray) -> dict[str, float]:
    return metrics(total[:12]) | {"chrf": chrf.score(total[12:])}


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    if args.hyp:
        evaluate_files(args)
    else:
        evaluate_checkpoint(args, cli.typed_flags(argv))


if __name__ == "__main__":
    main()
