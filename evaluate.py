"""Sec. 5.1: BLEU-1 to BLEU-4 and ROUGE-L, in the paper's convention.

    python evaluate.py                                       translate the test split, score it, write the report
    python evaluate.py --hyp FILE --ref FILE                 score two text files, a sentence a line
    python evaluate.py --compare runs/other/eval/test.txt    also test the difference from another system

The references are the annotation's own text. Each score comes with a bootstrap 95% interval.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
import numpy as np
from sacrebleu.metrics import BLEU
from support.cli import LEADER, TranslationOptions, UserError, command, say
from support.datasets import SPLITS, DataOptions, Dataset
from support.sentences import Sentences, as_references, paired, read_sentences
from support.video import Clip

METRICS = {"bleu1": "BLEU-1", "bleu2": "BLEU-2", "bleu3": "BLEU-3", "bleu4": "BLEU-4", "rouge_l": "ROUGE-L"}
BETA = 1.2  # of ROUGE-L's F-measure. The paper says F1, and its numbers come from this.
MAX_WORDS = 5000  # in a sentence
SAMPLES = 1000  # for the intervals and the paired test
# The scripts without spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters.
UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"


def by_character(references: Sequence[str]) -> bool:
    text = "".join(words(" ".join(references)))
    return len(re.findall(UNSPACED, text)) > len(text) / 3


def words(sentence: str, characters: bool = False) -> list[str]:
    """NFKC first: mBART's tokenizer turns ，？！ into ASCII, so the reference must be treated alike."""
    parts = unicodedata.normalize("NFKC", sentence).split()
    return list("".join(parts)) if characters else parts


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


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str], bleu: BLEU) -> np.ndarray:
    """For each sentence: its matching 1- to 4-grams, all its 1- to 4-grams, both lengths, its ROUGE-L, and a 1."""
    rows: list[list[float]] = []
    characters = by_character(references)
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        hyp, ref = words(hypothesis, characters), words(reference, characters)
        if max(len(hyp), len(ref)) > MAX_WORDS:
            raise UserError(f"sentence {len(rows) + 1} has over {MAX_WORDS} words; put one sentence on each line.")
        found = bleu.corpus_score([" ".join(words(hypothesis))], [[" ".join(words(reference))]])
        rows.append([*found.counts, *found.totals, found.sys_len, found.ref_len, rouge_l(hyp, ref), 1])
    return np.array(rows)


def sacrebleu_for(references: Sequence[str], tokenize: str | None = None) -> BLEU:
    try:
        return BLEU(tokenize=tokenize or ("char" if by_character(references) else "13a"), references=[[""]])
    except (KeyError, ImportError, RuntimeError):
        raise UserError(f"--tokenize takes {', '.join(BLEU.TOKENIZERS)}; some need more packages.") from None


def metrics(total: np.ndarray) -> dict[str, float]:
    """The scores of a corpus, from the sum of its sentences' counts. BLEU-n is corpus BLEU of order n."""
    *counts, rouge_sum, sentences = total.tolist()
    *grams, hyp_length, ref_length = map(round, counts)
    matching, ngrams, scores = grams[:4], grams[4:], {}
    for n in (1, 2, 3, 4):
        bleu = BLEU.compute_bleu(matching[:n], ngrams[:n], hyp_length, ref_length, "exp", max_ngram_order=n)
        scores[f"bleu{n}"] = bleu.score
    return scores | {"rouge_l": 100 * rouge_sum / sentences}


def score(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    return metrics(sentence_counts(hypotheses, references, sacrebleu_for(references)).sum(0))


def resampled(counts: np.ndarray) -> np.ndarray:
    """The scores of SAMPLES bootstrap corpora, (SAMPLES, 5). The seed is fixed, so two systems get the same corpora."""
    rng, n = np.random.default_rng(0), len(counts)
    totals = (np.bincount(rng.integers(n, size=n), minlength=n) @ counts for _ in range(SAMPLES))
    return np.array([list(metrics(total).values()) for total in totals])


def intervals(samples: np.ndarray) -> dict[str, list[float]]:
    return dict(zip(METRICS, np.percentile(samples, [2.5, 97.5], axis=0).T.tolist(), strict=True))


def compare(ours: np.ndarray, theirs: np.ndarray) -> dict[str, dict]:
    """A two-sided paired permutation test, which is valid for any number of sentences."""
    # p is how often the systems differ at least as much when each pair of their translations is swapped at random.
    rng, total, other_total, gaps = np.random.default_rng(0), ours.sum(0), theirs.sum(0), theirs - ours
    swaps = (rng.integers(2, size=len(ours)) @ gaps for _ in range(SAMPLES))
    swapped = [(metrics(total + moved), metrics(other_total - moved)) for moved in swaps]
    found, other = {}, metrics(other_total)
    for key, interval in intervals(resampled(ours) - resampled(theirs)).items():
        difference = metrics(total)[key] - other[key]
        p = (1 + sum(abs(a[key] - b[key]) >= abs(difference) - 1e-9 for a, b in swapped)) / (1 + SAMPLES)
        found[key] = {"other": other[key], "difference": difference, "interval": interval, "p": p}
    return found


def with_period(sentences: Sequence[str]) -> list[str]:
    """SignJoey's convention. A system that writes the " ." itself is left alone, even where it forgot one."""
    if sum(sentence.endswith(" .") for sentence in sentences) > len(sentences) / 2:
        return list(sentences)
    return [f"{sentence} ." if sentence and not sentence.endswith(" .") else sentence for sentence in sentences]


def summary(found: dict[str, Any]) -> str:
    lines = []
    for key, name in METRICS.items():
        low, high = found["intervals"][key]
        lines.append(f"{name:8}{found[key]:6.2f}   95% interval {low:6.2f} to {high:6.2f}")
        if versus := found.get("comparison", {}).get(key):
            lines[-1] += "   other {other:6.2f}, difference {difference:+.2f}, p = {p:.3f}".format(**versus)
    skipped = f", {len(found['skipped'])} more left out" if found.get("skipped") else ""
    lines += [f"{found['sentences']} sentences{skipped}; {found['convention']}", found["signature"]]
    return "\n".join([*lines, found.get("warning", "")]).strip()


@dataclass
class Options(DataOptions, TranslationOptions):
    split: Annotated[Literal["train", "dev", "test"], "the clips to translate"] = "test"
    descriptions_from: Annotated[str | None, "folder of the descriptions, if they are not the run's own"] = None
    augmentation: Annotated[bool, "show a clip before and after augmentation in the report"] = False
    hyp: Annotated[str | None, "score this file of translations, and run no model"] = None
    ref: Annotated[str | None, "the references for --hyp: a text file, or an annotation table"] = None
    compare: Annotated[str | None, "another system's translations, for a paired permutation test"] = None
    period: Annotated[bool, 'append " ." to each sentence, as SignJoey and many later papers do'] = False
    tokenize: Annotated[str | None, "sacreBLEU's, such as none (default: 13a, or char if the script needs it)"] = None
    json: Annotated[bool, "print the results as JSON"] = False


def results(hypotheses: list[str], references: list[str], other: list[str] | None, args: Options) -> dict[str, Any]:
    """The scores with all that is needed to publish them. `other` is a second system's hypotheses."""
    prepare, bleu = with_period if args.period else list, sacrebleu_for(references, args.tokenize)
    counts = sentence_counts(prepare(hypotheses), prepare(references), bleu)
    unit = "characters" if by_character(references) else "words"
    stop = '" ." appended' if args.period else "text as annotated"
    found: dict[str, Any] = metrics(counts.sum(0)) | {"intervals": intervals(resampled(counts))}
    found |= {"sentences": len(references), "lang": args.lang, "signature": str(bleu.get_signature())}
    found["convention"] = f"{stop}, NFKC, by {unit}; ROUGE-L is the mean F-measure with beta {BETA}"
    if other is not None:
        found["comparison"] = compare(counts, sentence_counts(prepare(other), prepare(references), bleu))
    return found


def seen_before(clips: list[Clip], split: str, seen: dict[str, list[int]] | None) -> dict[str, Any]:
    """How many of the clips are, by their content, among those that the checkpoint was trained on or chosen on."""
    if seen is None:  # the authors' checkpoint, or one of format 1
        return {"seen": None}
    stamps, earlier = [clip.stamp for clip in clips], SPLITS[: SPLITS.index(split)]
    counts = {name: int(np.isin(stamps, seen[name]).sum()) for name in earlier}
    overlaps = " and ".join(f"{count} were in its {name} split" for name, count in counts.items() if count)
    warning = f"Not a held-out score: the model has seen some of these {len(clips)} clips ({overlaps})."
    return {"seen": counts} | ({"warning": warning} if overlaps else {})


def evaluate_split(args: Options) -> dict[str, Any]:
    # Imported here because PyTorch takes seconds to load, and scoring two files does without it.
    from data import Loader, augmented_views
    from support import checkpoint, descriptions, ranks, report
    from translate import Translator

    device, saved = ranks.start(), checkpoint.Checkpoint.read(args.checkpoint or args.best("finetune"), "finetune")
    saved.inherit_settings(args, checkpoint.DATA)
    dataset, stem = Dataset(args), args.folder("eval") / args.split
    args.lang, clips = dataset.lang, ranks.broadcast(dataset.clips(args.split, scored=True) if LEADER else [])
    references = Sentences([clip.text for clip in clips], [clip.name for clip in clips], f"the {args.split} split")
    other = paired(read_sentences(Path(args.compare), args), references) if args.compare else None
    sacrebleu_for(references.texts, args.tokenize)  # a wrong name is refused before the work
    say(f"Translating {len(clips)} {args.split} clips of {args.data} with {saved.path}.")
    model, tokenizer = saved.network(device, lm=args.lm, lang=args.lang)
    described = model.config.descriptions and not model.config.mapper  # Table 3, rows 2 and 4
    loader = Loader(model.config, descriptions.open_descriptions(args, clips) if described else None, args.workers)
    translations = Translator(model, tokenizer, args.max_new_tokens, args.beams, args.batch_size).split(clips, loader)
    hypotheses = [translation.text for translation in translations]

    found = results(hypotheses, references.texts, other, args) | seen_before(clips, args.split, saved.info.get("seen"))
    if args.limit:
        found["warning"] = f"Only a trial, on at most {args.limit} clips a split. {found.get('warning', '')}".strip()
    found |= {key: getattr(args, key) for key in ("split", "data", "beams", "max_new_tokens")}
    ancestors = saved.info.get("ancestors", [None])  # checksums of weights
    found |= {"step": saved.info.get("step"), "weights": ancestors[-1], "stage_1": ancestors[0]}
    found |= {"skipped": [clip.name for clip in dataset.skipped], "checkpoint": str(saved.path)}
    if LEADER:
        split = partial(words, characters=by_character(references.texts))
        pairs = zip(clips, map(split, hypotheses), map(split, references.texts), strict=True)
        examples = [{"clip": clip, "words": pair, "rouge": 100 * rouge_l(*pair)} for clip, *pair in pairs]
        views = augmented_views(list(report.strip(clips[0]).values()), model.config) if args.augmentation else {}
        contents = {
            ".txt": "".join(f"{clip.name}\t{text}\n" for clip, text in zip(clips, hypotheses, strict=True)),
            ".ref.txt": "".join(f"{clip.name}\t{clip.text}\n" for clip in clips),
            ".html": report.page(found, METRICS, examples, views, args),
            ".json": json.dumps(found, indent=2) + "\n",
        }
        report.save(stem, contents)
        say(f"Wrote {stem}.json, the translations in {stem}.txt and the report {stem}.html.")
    return found


@command
def main(args: Options) -> None:
    if args.hyp and args.ref:
        references = as_references(read_sentences(Path(args.ref), args, args.split if "split" in args.typed else None))
        other = paired(read_sentences(Path(args.compare), args), references) if args.compare else None
        found = results(paired(read_sentences(Path(args.hyp), args), references), references.texts, other, args)
    elif args.hyp or args.ref:
        raise UserError("scoring files takes both --hyp and --ref.")
    else:
        found = evaluate_split(args)
    if LEADER:
        print(json.dumps(found) if args.json else summary(found))


if __name__ == "__main__":
    main()
