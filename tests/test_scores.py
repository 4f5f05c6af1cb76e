import json
from itertools import combinations

import pytest
from helpers import SHARED, call, needs_shared, refusal
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

import evaluate
from evaluate import results, rouge_l, score

WORDS = st.lists(st.sampled_from(["a", "b", "c,", "D"]), max_size=7)


@pytest.fixture
def flags(tmp_path):
    def write(hyp, ref, lang="en"):
        (tmp_path / "hyp").write_bytes(hyp.encode())
        (tmp_path / "ref").write_bytes(ref.encode())
        return ["--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref", "--lang", lang, "--json"]

    return write


def scored(capsys, *flags):
    call(evaluate, *flags)
    return json.loads(capsys.readouterr().out)


@given(st.lists(st.tuples(WORDS, WORDS.filter(bool)), min_size=1, max_size=6))
def test_bleu_is_sacrebleus_corpus_bleu(pairs):
    hypotheses, references = ([" ".join(words) for words in side] for side in zip(*pairs, strict=True))
    ours = score(hypotheses, references, "en")
    for n in (1, 2, 3, 4):
        assert ours[f"bleu{n}"] == pytest.approx(BLEU(max_ngram_order=n).corpus_score(hypotheses, [references]).score)


@given(WORDS, WORDS.filter(bool))
def test_rouge_l_against_trying_every_subsequence(hyp, ref):
    common = max(n for n in range(8) if set(combinations(hyp, n)) & set(combinations(ref, n)))
    assert rouge_l(hyp, ref) == pytest.approx(2.44 * common / (1.44 * len(ref) + len(hyp)))


def test_chinese_is_scored_by_character_after_nfkc(flags):
    for lang in ("zh", "zh_CN", "ZH-tw", "zho_Hans"):
        assert score(["你好,世 界!"], ["你好，世界！"], lang) == pytest.approx(dict.fromkeys(evaluate.METRICS, 100))
    assert score(["我爱他们"], ["我爱你们"], "zh")["bleu1"] == pytest.approx(75)
    assert "--lang zh" in refusal(evaluate, *flags("你好\n", "你好\n", "de"))


@pytest.mark.parametrize(
    "hyp, ref",
    [
        ("a b c d\n\n", "a b c d\ne f g h\n"),
        ("\ufeffa b c d\r\n\r\n\r\n", "a b c d\r\ne f g h"),
        ("a b c d\n\n\n", "a b c d\n\ne f g h\n\n"),
        ("two\t\none\ta b c d\n", "one\ta b c d\ntwo\te f g h\n"),
        ("my one\ta b c d\nmy two\t\n", "video,text\n./my one,a b c d\n.\\my two,e f g h\n"),
        ("test/one|a b c d\ntest/two|\n", "Video;Text\none;a b c d\ntwo;e f g h\n"),
    ],
)
def test_an_empty_hypothesis_counts_in_any_kind_of_file(flags, capsys, hyp, ref):
    found = scored(capsys, *flags(hyp, ref))
    assert (found["sentences"], found["rouge_l"], found["bleu4"]) == pytest.approx((2, 50, 36.79), abs=0.01)
    assert "tok:13a" in found["signature"] and "1.2" in found["convention"]


@pytest.mark.parametrize(
    "hyp, ref, cause",
    [
        ("a\n", "a\nb\n", "has 1 sentences"),
        ("a\nb\nc\n", "a\nb\n", "has 3 sentences"),
        ("a\nb\nc\n", "a\n\nc\n", "line 2"),
        ("x\ta\ny\tb\n", "x\ta\nz\tb\n", "same clips"),
        ("", "", "no sentences"),
        ("a " * 6000, "a", "over 5000 words"),
    ],
)
def test_files_that_do_not_match_are_refused(flags, hyp, ref, cause):
    assert cause in refusal(evaluate, *flags(hyp, ref))


def test_the_period_convention():
    expected = score(["a b x ."], ["a b c ."], "de")
    for hypothesis in ("a b x", "a b x ."):
        found = results([hypothesis], ["a b c"], "de", True, None)
        assert expected.items() <= found.items() and '" ."' in found["convention"]


def test_the_interval_and_the_paired_test(flags, capsys, tmp_path):
    right, wrong = "a b c d\n", "w x y z\n"
    files = flags(right * 200 + wrong * 200, right * 400)

    def against(other):
        (tmp_path / "other").write_text(other)
        return scored(capsys, *files, "--compare", tmp_path / "other")["comparison"]["rouge_l"]

    assert scored(capsys, *files)["intervals"]["rouge_l"] == pytest.approx([45.1, 54.9], abs=0.6)  # 1.96 √(pq/n)
    assert against(right * 200 + wrong * 200)["p"] == 1
    assert against(wrong * 210 + right * 190)["p"] > 0.3
    paired = against(right * 190 + wrong * 210)  # the same score as the last, but never the better of the two
    assert paired["p"] < 0.01 and paired["difference"] == 2.5


@needs_shared
def test_signjoeys_published_scores(capsys):
    hyp, ref = (
        SHARED / "data/scores/signjoey_phoenix14t_test.txt",
        SHARED / "data/phoenix14t/PHOENIX-2014-T.test.corpus.csv",
    )
    found = scored(capsys, "--hyp", hyp, "--ref", ref, "--lang", "de", "--period", "--json")
    assert [round(found[key], 2) for key in evaluate.METRICS] == [47.68, 34.81, 27.09, 22.14, 47.75]
