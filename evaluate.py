"""Sec. 5.1: BLEU-1 to BLEU-4 and ROUGE-L, in the paper's convention.

    python evaluate.py                                       translate the test split, score it, write the report
    python evaluate.py --hyp FILE --ref FILE --lang de       score two text files, a sentence a line
    python evaluate.py --compare runs/other/eval/test.txt    also test the difference from another system

The references are the annotation's own text. Each score comes with a bootstrap 95% interval.
"""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from sacrebleu.metrics import BLEU

from support import files
from support.cli import LEADER, Argv, TranslationOptions, UserError, command, parse, say
from support.datasets import DataOptions, Dataset
from support.sentences import Sentences, paired_with, read_hypotheses_and_references

METRICS = {"bleu1": "BLEU-1", "bleu2": "BLEU-2", "bleu3": "BLEU-3", "bleu4": "BLEU-4", "rouge_l": "ROUGE-L"}
BETA = 1.2  # of ROUGE-L's F-measure. The paper says F1, and its numbers come from this.
MAX_WORDS = 5000  # in a sentence
SAMPLES = 1000  # for the intervals and the paired test


def by_character(lang: str) -> bool:
    """Chinese, and Japanese with it, has no spaces between words."""
    return re.split("[-_]", lang.lower())[0] in ("zh", "zho", "cmn", "yue", "chinese", "ja", "jpn")


def check_language(sentences: Sequence[str], lang: str) -> None:
    text = "".join("".join(sentences).split())
    if not by_character(lang) and len(re.findall("[\u4e00-\u9fff]", text)) > len(text) / 2:
        raise UserError(f"the sentences are Chinese, which is scored by character; give --lang zh, not {lang}.")


def words(sentence: str, lang: str) -> list[str]:
    """NFKC first: mBART's tokenizer turns ，？！ into ASCII, so the reference must be treated alike."""
    parts = unicodedata.normalize("NFKC", sentence).split()
    return list("".join(parts)) if by_character(lang) else parts


def rouge_l(hypothesis: list[str], reference: list[str]) -> float:
    """The F-measure of the longest common subsequence, for one sentence."""
    row = [0] * (len(reference) + 1)
    for word in hypothesis:
        above, row = row, [0]
        for j, other in enumerate(reference):
            row.append(above[j] + 1 if word == other else max(above[j + 1], row[j]))
    if not row[-1]:
        return 0.0
    precision, recall = row[-1] / len(hypothesis), row[-1] / len(reference)
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str], lang: str) -> np.ndarray:
    """For each sentence: its matching 1- to 4-grams, all its 1- to 4-grams, both lengths, its ROUGE-L, and a 1."""
    bleu = BLEU(tokenize=tokenizer(lang), effective_order=True)  # that option does not affect the counts
    rows: list[list[float]] = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        hyp, ref = words(hypothesis, lang), words(reference, lang)
        if max(len(hyp), len(ref)) > MAX_WORDS:
            raise UserError(f"sentence {len(rows) + 1} has over {MAX_WORDS} words; put one sentence on each line.")
        found = bleu.sentence_score(" ".join(hyp), [" ".join(ref)])
        rows.append([*found.counts, *found.totals, found.sys_len, found.ref_len, rouge_l(hyp, ref), 1])
    return np.array(rows)


def metrics(total: np.ndarray) -> dict[str, float]:
    """The scores of a corpus, from the sum of its sentences' counts. BLEU-n is corpus BLEU of order n."""
    *counts, rouge_sum, sentences = total.tolist()
    *grams, hyp_length, ref_length = map(round, counts)
    matching, ngrams, scores = grams[:4], grams[4:], {}
    for n in (1, 2, 3, 4):
        bleu = BLEU.compute_bleu(matching[:n], ngrams[:n], hyp_length, ref_length, "exp", max_ngram_order=n)
        scores[f"bleu{n}"] = bleu.score
    return scores | {"rouge_l": 100 * rouge_sum / sentences}


def score(hypotheses: Sequence[str], references: Sequence[str], lang: str) -> dict[str, float]:
    return metrics(sentence_counts(hypotheses, references, lang).sum(0))


def resampled(counts: np.ndarray) -> np.ndarray:
    """The scores of SAMPLES bootstrap corpora, (SAMPLES, 5). The seed is fixed, so two systems get the same corpora."""
    rng, n = np.random.default_rng(0), len(counts)
    totals = (np.bincount(rng.integers(n, size=n), minlength=n) @ counts for _ in range(SAMPLES))
    return np.array([list(metrics(total).values()) for total in totals])


def intervals(samples: np.ndarray) -> dict[str, list[float]]:
    return dict(zip(METRICS, np.percentile(samples, [2.5, 97.5], axis=0).T.tolist(), strict=True))


def compare(ours: np.ndarray, theirs: np.ndarray) -> dict[str, dict]:
    """A two-sided paired permutation test, which is valid for any number of sentences.

    p is how often the systems differ at least as much when each pair of their translations is swapped at random.
    """
    rng, total, other_total, gaps = np.random.default_rng(0), ours.sum(0), theirs.sum(0), theirs - ours
    swaps = (rng.integers(2, size=len(ours)) @ gaps for _ in range(SAMPLES))
    swapped = [(metrics(total + moved), metrics(other_total - moved)) for moved in swaps]
    found, other = {}, metrics(other_total)
    for key, interval in intervals(resampled(ours) - resampled(theirs)).items():
        difference = metrics(total)[key] - other[key]
        p = (1 + sum(abs(a[key] - b[key]) >= abs(difference) - 1e-9 for a, b in swapped)) / (1 + SAMPLES)
        found[key] = {"other": other[key], "difference": difference, "interval": interval, "p": p}
    return found


def tokenizer(lang: str) -> str:
    return "char" if by_character(lang) else "13a"


def with_period(sentences: Sequence[str]) -> list[str]:
    """SignJoey's convention. A system that writes the " ." itself is left alone, even where it forgot one."""
    if sum(sentence.endswith(" .") for sentence in sentences) > len(sentences) / 2:
        return list(sentences)
    return [f"{sentence} ." if sentence and not sentence.endswith(" .") else sentence for sentence in sentences]


def results(hypotheses: list[str], references: list[str], lang: str, period: bool, other: list[str] | None) -> dict:
    """The scores with all that is needed to publish them. `other` is a second system's hypotheses."""
    check_language(references, lang)
    prepare = with_period if period else list
    counts = sentence_counts(prepare(hypotheses), prepare(references), lang)
    signature = BLEU(tokenize=tokenizer(lang), references=[[""]]).get_signature()
    unit, stop = "characters" if by_character(lang) else "words", '" ." appended' if period else "text as annotated"
    found = metrics(counts.sum(0)) | {
        "intervals": intervals(resampled(counts)),
        "sentences": len(references),
        "lang": lang,
        "signature": str(signature),
        "convention": f"{stop}, NFKC, by {unit}; ROUGE-L is the mean F-measure with beta {BETA}",
    }
    if other is not None:
        found["comparison"] = compare(counts, sentence_counts(prepare(other), prepare(references), lang))
    return found


def summary(found: dict[str, Any]) -> str:
    lines = []
    for key, name in METRICS.items():
        low, high = found["intervals"][key]
        lines.append(f"{name:8}{found[key]:6.2f}   95% interval {low:6.2f} to {high:6.2f}")
        if versus := found.get("comparison", {}).get(key):
            lines[-1] += (
                f"   other {versus['other']:6.2f}, difference {versus['difference']:+.2f}, p = {versus['p']:.3f}"
            )
    skipped = f", {len(found['skipped'])} more left out" if found.get("skipped") else ""
    return "\n".join([*lines, f"{found['sentences']} sentences{skipped}; {found['convention']}", found["signature"]])


@dataclass
class Options(DataOptions, TranslationOptions):
    split: Annotated[Literal["train", "dev", "test"], "the clips to translate"] = "test"
    descriptions_from: Annotated[str | None, "folder of the descriptions, if they are not the run's own"] = None
    augmentation: Annotated[bool, "show a clip before and after augmentation in the report"] = False
    hyp: Annotated[str | None, "score this file of translations, and run no model"] = None
    ref: Annotated[str | None, "the references for --hyp: a text file, or an annotation table"] = None
    compare: Annotated[str | None, "another system's translations, for a paired permutation test"] = None
    period: Annotated[bool, 'append " ." to each sentence, as SignJoey and many later papers do'] = False
    json: Annotated[bool, "print the results as JSON"] = False


def evaluate_files(args: Options) -> dict[str, Any]:
    if not (args.hyp and args.ref and args.lang):
        raise UserError("scoring files takes all three of --hyp, --ref and --lang.")
    hypotheses, references = read_hypotheses_and_references(Path(args.hyp), Path(args.ref))
    other = paired_with(references, Path(args.compare)) if args.compare else None
    return results(hypotheses, references.texts, args.lang, args.period, other)


def evaluate_split(args: Options) -> dict[str, Any]:
    # Imported here because PyTorch takes seconds to load, and scoring two files does without it.
    from data import Loader, augmented_views
    from model import TextEncoder
    from pretrain import similarity
    from support import ranks, report
    from support.checkpoint import DATA, Checkpoint
    from support.descriptions import open_descriptions
    from translate import Translator

    device, stem = ranks.start(), Path(args.out, "eval", args.split)
    if args.compare and Path(args.compare).resolve() == stem.with_suffix(".txt").resolve():
        raise UserError(f"this evaluation would replace {args.compare}; give it another --out.")
    saved = Checkpoint.read(args.checkpoint or Path(args.out, "finetune/best.safetensors"), "finetune")
    saved.inherit_settings(args, DATA)
    dataset = Dataset(args)
    clips, lang = dataset.clips(args.split, scored=True), dataset.lang
    check_language([clip.text for clip in clips], lang)
    references = Sentences([clip.text for clip in clips], [clip.name for clip in clips], f"the {args.split} split")
    other = paired_with(references, Path(args.compare)) if args.compare else None
    say(f"Translating {len(clips)} {args.split} clips of {args.data} with {saved.path}.")
    model, tokens = saved.network(device, lm=args.lm, lang=lang)
    needs_descriptions = model.config.descriptions and not model.config.mapper  # Table 3, rows 2 and 4
    descriptions = open_descriptions(args.out, args.descriptions_from, clips) if needs_descriptions else None
    translator = Translator(model, tokens, args.max_new_tokens, args.beams, args.batch_size)
    translations = translator.split(clips, Loader(model.config, descriptions, args.workers))
    hypotheses = [translation.text for translation in translations]

    found = results(hypotheses, references.texts, lang, args.period, other)
    found |= {"split": args.split, "skipped": [clip.name for clip in dataset.skipped], "checkpoint": str(saved.path)}
    found |= {"beams": args.beams, "max_new_tokens": args.max_new_tokens}
    if LEADER:
        pairs = [(words(text, lang), words(clip.text, lang)) for text, clip in zip(hypotheses, clips, strict=True)]
        examples = [report.Example(clip, *pair, 100 * rouge_l(*pair)) for clip, pair in zip(clips, pairs, strict=True)]
        shown = slice(None, None, math.ceil(len(clips) / report.MATRIX))
        texts, limit = references.texts[shown], model.lm.config.max_position_embeddings
        L_tilde = TextEncoder(model.psi_enc)([tokens.encode(text)[:limit] for text in texts])
        cosines = similarity(L_tilde.new_tensor([t.M for t in translations[shown]]), L_tilde).tolist()
        views = augmented_views(report.strip(clips[0]), model.config.image_size) if args.augmentation else {}
        page = report.page(found, METRICS, examples, {"texts": texts, "cosines": cosines}, views, args)
        with files.lock(stem.parent):
            for suffix, texts in ((".txt", hypotheses), (".ref.txt", references.texts)):
                files.write(
                    stem.with_suffix(suffix), "".join(f"{c.name}\t{t}\n" for c, t in zip(clips, texts, strict=True))
                )
            files.write(stem.with_suffix(".json"), json.dumps(found, indent=2) + "\n")
            files.write(stem.with_suffix(".html"), page)
        say(f"Wrote {stem}.json, the translations in {stem}.txt and the report {stem}.html.")
    return found


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    found = evaluate_files(args) if args.hyp or args.ref else evaluate_split(args)
    if LEADER:
        print(json.dumps(found) if args.json else summary(found))


if __name__ == "__main__":
    main()
