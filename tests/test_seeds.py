"""tools.table: its rows, its test over seeds and sentences, and its three formats."""

import csv
import io
import json
import random
import re
import shutil
import statistics

import numpy as np
import pytest
from helpers import WORDS, call, finetune_flags, pretrain_flags, refusal, saved
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import CHRF

import evaluate
import finetune
from support.scoring import chrf, seeds
from support.scoring.text import convention_for, normalise
from support.tabulating import formats
from tools import table

SENTENCES = st.text("ab cé雨,", max_size=12)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=5))
def test_chrf_is_sacrebleus(pairs):
    hypotheses, references = zip(*pairs, strict=True)
    theirs = CHRF().corpus_score(hypotheses, [[normalise(text) for text in references]])
    ours = chrf.score(chrf.sentence_counts(hypotheses, references).sum(axis=0))
    assert ours == pytest.approx(theirs.score)


def share_called_different(counts, seed_noise, sentence_noise, gap=0.0, trials=500):
    """Two systems with equal means, or a `gap` apart, on 30 sentences that each trial draws anew.

    A sentence suits one system more than the other, whatever the seed, and so does a seed.
    """
    rng = np.random.default_rng(0)
    corpora = rng.multinomial(30, [1 / 30] * 30, size=200).T / 30
    found = 0
    for _ in range(trials):
        systems = []
        for count, noise, mean in zip(counts, seed_noise, (0, gap), strict=True):
            scores = mean + rng.normal(0, noise, (count, 1)) + rng.normal(0, sentence_noise, 30)
            scores += rng.normal(0, 0.5, (count, 30))
            systems.append(seeds.Runs(scores.mean(axis=1), scores @ corpora))
        found += seeds.p_value(*systems, sentences=30) <= 0.05
    return found / trials


@pytest.mark.parametrize("counts", [(2, 2), (3, 3), (2, 6)])
@pytest.mark.parametrize("seed_noise, sentence_noise", [((1, 1), 0), ((3, 0), 1), ((0, 0), 9)])
def test_equal_systems_are_called_different_at_most_once_in_twenty(
    counts, seed_noise, sentence_noise
):
    two_standard_errors = 0.02  # of 500 trials
    assert share_called_different(counts, seed_noise, sentence_noise) <= 0.05 + two_standard_errors


def test_a_clear_gap_is_found_with_three_seeds():
    assert share_called_different((3, 3), (1, 1), 1, gap=6, trials=100) > 0.9


def test_with_one_source_of_noise_it_is_students_test():
    """t = 4.303 is the 5% point for two degrees of freedom."""
    ours = np.array([-1, 0, 1]) + 4.303 / 3**0.5
    runs = [seeds.Runs(scores, np.zeros((3, 9))) for scores in (ours, np.zeros(3))]
    assert seeds.p_value(*runs, sentences=9) == pytest.approx(0.05, abs=0.002)


@pytest.fixture(scope="module")
def real(inputs, trained, tmp_path_factory):
    """Three scored runs: the whole method, its stage 2 with another seed, and no stage 1."""
    folder = tmp_path_factory.mktemp("runs")
    shutil.copytree(trained, folder / "full")
    stage_1 = ["--checkpoint", trained / "pretrain/best.safetensors"]
    call(finetune, *finetune_flags(folder / "again"), *stage_1, "--epochs", 2, "--seed", 1)
    scratch = [*pretrain_flags(inputs, folder / "bare"), *finetune_flags(folder / "bare")]
    call(finetune, *scratch, "--epochs", 2, "--from-scratch", "--no-descriptions")
    for name in ("full", "again", "bare"):
        call(evaluate, "--out", folder / name, "--max-new-tokens", 8)
    return folder


def rows_of(capsys, *arguments):
    capsys.readouterr()
    call(table, *arguments, "--format", "csv")
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def stored(run):
    return json.loads((run / "eval/test.json").read_text())


def test_real_runs_are_grouped_and_labelled(real, capsys):
    rows = rows_of(capsys, real / "full", real / "bare", real / "again")
    assert [(row["run"], row["seeds"]) for row in rows] == [
        ("default", "2"),
        ("'--no-descriptions; finetune.py --from-scratch", "1"),
    ]
    scores = [stored(real / name)["chrf"] for name in ("full", "again")]
    assert float(rows[0]["chrf_mean"]) == pytest.approx(statistics.mean(scores))
    assert float(rows[0]["chrf_std"]) == pytest.approx(statistics.stdev(scores))


def test_a_result_and_settings_json_say_how_the_run_was_trained(real):
    result = stored(real / "again")
    first, second = result["training"]
    assert (result["seed"], first["seed"], first["flags"]["lr"]) == (1, 0, 1e-3)
    assert result["commit"] == second["commit"] and first["described"]["prompt"] == "3"

    settings = json.loads((real / "again/finetune/settings.json").read_text())
    assert settings["training"] == result["training"]
    assert saved(real / "again", "finetune").header.settings.items() <= settings.items()


def test_a_checkpoint_tells_whether_its_run_had_finished(trained, out):
    shutil.copytree(trained / "pretrain", out / "pretrain")
    taken = [saved(out, "pretrain", name).records[-1] for name in ("best", "last")]
    assert [(each.is_last, each.epochs_done) for each in taken] == [(False, None), (True, None)]
    log = out / "pretrain/log.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    assert saved(out, "pretrain").records[-1].epochs_done == 1


def made_up(real, folder, seed, errors=0.0, change=lambda result: None, count=40):
    """A result with a real one's provenance, and this share of its words wrong."""
    references = [" ".join(random.Random(n).choices(WORDS, k=9)) for n in range(count)]
    rng = random.Random(seed)
    hypotheses = [
        " ".join("fog" if rng.random() < errors else word for word in text.split())
        for text in references
    ]
    counts = evaluate.all_counts(hypotheses, references, convention_for(references))
    result = stored(real / "full") | evaluate.all_metrics(counts.sum(axis=0))
    result["sentences"] = count
    result["training"][-1]["seed"] = seed
    change(result)

    (folder / "eval").mkdir(parents=True)
    (folder / "eval/test.json").write_text(json.dumps(result))
    for name, texts in {"test.txt": hypotheses, "test.ref.txt": references}.items():
        (folder / "eval" / name).write_text("".join(f"clip\t{text}\n" for text in texts))
    return folder


def with_stage_1(**flags):
    return lambda result: result["training"][0]["flags"].update(flags)


def test_a_worse_system_is_told_from_an_equal_one(real, tmp_path, capsys):
    runs = []
    for n, errors in enumerate([0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.4, 0.4, 0.4]):
        runs.append(made_up(real, tmp_path / str(n), n, errors, with_stage_1(lam=n // 3)))
    first, equal, worse = rows_of(capsys, *runs)
    assert first["bleu4_p"] == "" and worse["run"] == "pretrain.py --lam 2"
    assert float(equal["bleu4_p"]) > 0.1 and float(worse["bleu4_p"]) < 0.05

    call(table, *runs, "--format", "latex")
    latex = capsys.readouterr().out
    assert f"{float(worse['bleu4_mean']):.2f} $\\pm$ {float(worse['bleu4_std']):.2f}" in latex
    assert f"{float(worse['bleu4_p']):.3f} \\\\" in latex


@pytest.mark.parametrize(
    "change, label",
    [
        (lambda result: result.update(beams=1), "evaluate.py --beams 1"),
        (lambda result: result["training"][0].update(epochs_done=1), "pretrain.py (stopped"),
        (lambda result: result["training"][1].update(is_last=True), "finetune.py (its last"),
        (lambda result: result.update(code_checksum=1), "other code than in training"),
        (lambda result: result.update(clips_checksum=1), "--data data ("),
        (lambda result: result["training"][1].update(code_checksum=1), "code"),
        (lambda result: result["training"][0]["described"].update(every=2), "--every 2"),
        (lambda result: result["training"].insert(0, result["training"][0]), "earlier pretrain"),
    ],
)
def test_whatever_else_decides_a_result_makes_another_row(real, tmp_path, capsys, change, label):
    runs = [made_up(real, tmp_path / "a", 0), made_up(real, tmp_path / "b", 1, change=change)]
    _, second = rows_of(capsys, *runs)
    assert label in second["run"]


def test_a_caveat_names_its_row(real, tmp_path, capsys):
    def change(result):
        result.update(features=True, clips_checksum=1)

    call(table, made_up(real, tmp_path / "a", 0), made_up(real, tmp_path / "b", 0, change=change))
    assert "For row 2: Trained on fixed features" in capsys.readouterr().out


def test_ignore_pools_runs(real, tmp_path, capsys):
    runs = [made_up(real, tmp_path / str(n), n, change=with_stage_1(lam=n)) for n in (1, 2)]
    assert [row["seeds"] for row in rows_of(capsys, *runs, "--ignore", "lam")] == ["2"]
    assert "none of the runs" in refusal(table, *runs, "--ignore", "lamb")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"change": lambda result: result.update(split="dev")}, "the test and the dev split"),
        ({"change": lambda result: result.update(trial=32)}, "not both full runs"),
        ({"change": lambda result: result.update(convention="other")}, "conventions"),
        ({"change": lambda result: result["training"][1].update(sentences_checksum=1)}, "trained"),
        ({"count": 39}, "scored on different sentences"),
        ({"seed": 0}, "the same seed"),
        ({"change": lambda result: result.update(bleu4=1)}, "do not give its BLEU-4"),
        ({"change": lambda result: result.pop("training")}, "run evaluate.py again"),
    ],
)
def test_what_cannot_share_a_table_is_refused(real, tmp_path, options, cause):
    other = made_up(real, tmp_path / "b", **{"seed": 1} | options)
    assert cause in refusal(table, made_up(real, tmp_path / "a", 0), other)


@given(st.text("a -=@|<>&%$#_{}[]*`~^\\\n\"',", min_size=1))
def test_a_label_stays_text(label):
    rows = [formats.Row(label, 1, {"bleu4": formats.Cell(1, None, None)})]
    plain = " ".join(label.split())

    _, [cell, *_] = csv.reader(io.StringIO(formats.as_csv(rows)))
    assert cell in (plain, f"'{plain}") and not cell.startswith(("=", "-", "@"))

    markdown = formats.markdown_text(label)
    assert re.sub(r"\\(.)", r"\1", markdown) == plain
    assert not set(re.sub(r"\\.", "", markdown)) & set("|<>`*[_&")

    latex = re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]|\{[\[*]?\}", "x", formats.latex_text(label))
    assert not set(latex) & set("\\#$%&_{}~^<>|[*") and "--" not in latex


def test_the_report_shows_both_systems(real, out):
    lines = (real / "full/eval/test.ref.txt").read_text().splitlines()
    (out / "other.txt").write_text("".join(f"{line} hail\n" for line in lines)[:-1] + " <b>")
    checkpoint = real / "full/finetune/best.safetensors"
    call(evaluate, "--out", out, "--checkpoint", checkpoint, "--compare", out / "other.txt")
    page = (out / "eval/test.html").read_text()
    assert page.count("<mark>hail") == 3 and "<mark>hail &lt;b&gt;</mark>" in page
    assert f"p = {stored(out)['comparison']['bleu4']['p']:.3f}" in page
