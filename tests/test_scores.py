import csv
import gzip
import json
import pickle
import shutil
from itertools import combinations

import pytest
from helpers import SHARED, call, needs_shared, refusal
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

import evaluate
from evaluate import rouge_l, score
from support.scoring.not_words import code_in
from support.scoring.text import convention_for

WORDS = st.lists(st.sampled_from(["a", "b", "c,", "D"]), max_size=7)

METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l")  # the paper's


@pytest.fixture
def flags(tmp_path):
    def write(hyp, ref, lang="en"):
        (tmp_path / "hyp").write_bytes(hyp.encode())
        (tmp_path / "ref").write_bytes(ref.encode())
        return ["--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref", "--lang", lang, "--json"]

    return write


def results(hypotheses, references, other, period=False):
    convention = convention_for(references)
    return evaluate.full_result(hypotheses, references, other, convention, period, None).to_json()


def scored(capsys, *flags):
    call(evaluate, *flags)
    return json.loads(capsys.readouterr().out)


@given(st.lists(st.tuples(WORDS, WORDS.filter(bool)), min_size=1, max_size=6))
def test_bleu_is_sacrebleus_corpus_bleu(pairs):
    hypotheses, references = (
        [" ".join(words) for words in side] for side in zip(*pairs, strict=True)
    )
    ours = score(hypotheses, references)
    for n in (1, 2, 3, 4):
        assert ours[f"bleu{n}"] == pytest.approx(
            BLEU(max_ngram_order=n).corpus_score(hypotheses, [references]).score
        )


@given(WORDS, WORDS.filter(bool))
def test_rouge_l_against_trying_every_subsequence(hyp, ref):
    common = max(n for n in range(8) if set(combinations(hyp, n)) & set(combinations(ref, n)))
    assert rouge_l(hyp, ref) == pytest.approx(2.44 * common / (1.44 * len(ref) + len(hyp)))


@pytest.mark.parametrize(
    "hyp, ref, matching",
    [
        ("我爱他们", "我爱你们", 3),
        ("ฝนตก", "ฝนตง", 3),
        ("あめです", "ゆきです", 2),
        ("ຝນຕກ", "ຝນຕງ", 3),
        ("កខគឃ", "កខគង", 3),
        ("ကခဂဃ", "ကခဂင", 3),
    ],
)
def test_a_script_without_spaces_is_scored_by_character_whatever_the_language(
    flags, capsys, hyp, ref, matching
):
    found = scored(capsys, *flags(hyp, ref, "xx"))
    assert (found["bleu1"], found["rouge_l"]) == pytest.approx((25 * matching, 25 * matching))
    assert "tok:char" in found["signature"]


def test_both_sides_are_normalised_and_spaced_scripts_go_by_word():
    assert score(["你好,世 界!"], ["你好，世界！"]) == pytest.approx(dict.fromkeys(METRICS, 100))
    assert score(["비가 온다"], ["비가 왔다"])["bleu1"] == pytest.approx(50)
    assert score(["we say 你好 there"], ["we say 你们 there"])["bleu1"] == pytest.approx(75)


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
    assert (found["sentences"], found["rouge_l"], found["bleu4"]) == pytest.approx(
        (2, 50, 36.79), abs=0.01
    )
    assert "tok:13a" in found["signature"] and "1.2" in found["convention"]


@pytest.mark.parametrize(
    "hyp, ref, cause",
    [
        ("a\n", "a\nb\n", "has 1 sentences"),
        ("a\nb\nc\n", "a\nb\n", "has 3 sentences"),
        ("a\nb\nc\n", "a\n\nc\n", "line 2"),
        ("x\ta\ny\tb\n", "x\ta\nz\tb\n", "same clips"),
        ("", "", "no sentences"),
        ("", "a\n", "has 0 sentences"),
        ("a " * 6000, "a", "over 5000 words"),
    ],
)
def test_files_that_do_not_match_are_refused(flags, hyp, ref, cause):
    assert cause in refusal(evaluate, *flags(hyp, ref))


def test_the_period_convention():
    expected = score(["a b x ."], ["a b c ."])
    for hypothesis in ("a b x", "a b x ."):
        found = results([hypothesis], ["a b c"], None, period=True)
        assert expected.items() <= found.items() and '" ."' in found["convention"]


def test_the_interval_and_the_paired_test(flags, capsys, tmp_path):
    right, wrong = "a b c d\n", "w x y z\n"
    files = flags(right * 200 + wrong * 200, right * 400)

    def against(other):
        (tmp_path / "other").write_text(other)
        return scored(capsys, *files, "--compare", tmp_path / "other")["comparison"]["rouge_l"]

    assert scored(capsys, *files)["intervals"]["rouge_l"] == pytest.approx(
        [45.1, 54.9], abs=0.6
    )  # 1.96 √(pq/n)
    assert against(right * 200 + wrong * 200)["p"] == 1
    assert against(wrong * 210 + right * 190)["p"] > 0.3
    paired = against(
        right * 190 + wrong * 210
    )  # the same score as the last, but never the better of the two
    assert paired["p"] < 0.01 and paired["difference"] == 2.5


@needs_shared
def test_signjoeys_published_scores(capsys):
    hyp, ref = (
        SHARED / "data/scores/signjoey_phoenix14t_test.txt",
        SHARED / "data/phoenix14t/PHOENIX-2014-T.test.corpus.csv",
    )
    found = scored(capsys, "--hyp", hyp, "--ref", ref, "--lang", "de", "--period", "--json")
    assert [round(found[key], 2) for key in METRICS] == [47.68, 34.81, 27.09, 22.14, 47.75]
    found = scored(capsys, "--hyp", hyp, "--ref", ref, "--period", "--tokenize", "none", "--json")
    assert [round(found[key], 2) for key in METRICS] == [
        47.64,
        34.81,
        27.12,
        22.17,
        47.75,
    ]  # its own log


HYP = ["the train is early today", "we drive to the shop", "take a coat"]
REF = [
    "the bus is late again today",
    "we will walk to the station",
    "please take an umbrella with you",
]


@pytest.mark.parametrize(
    "line, seen",
    [
        ("sample: clip_00{n}.mp4, prediction: {text}", "a label, such as 'sample:'"),
        ("Ground Truth: {text}", "a label"),
        ("[pred] {text}", "a label"),
        ("Sample {n} prediction: {text}", "a label"),
        ("预测：{text}", "a label"),
        ("{text} <pad> <pad>", "markup"),
        ("{text} [SEP]", "markup"),
        ("#{n} {text}", "an id"),
        ("10{n}7 {text}", "an id"),
        ("clip{n} {text}", "an id"),
        ("dQwAwXWgXcQ,{text}", "an id"),
        ("{text}\t-0.3{n}", "a further column"),
        ("clip{n}\thyp={text}", "a label"),
        ('<seg id="{n}">{text}</seg>', "markup"),
        ("{text} </s>", "markup"),
        ('{{"id": {n}, "text": "{text}"}}', "JSON"),
        ('  "clip{n}": "{text}",', "JSON"),
        ("['{text}']", "JSON"),
        ('"{text}"', "JSON"),
        ("{n}. {text}", "an id"),
        ("{n} {text}", "an id"),
        ("{n},{text}", "an id"),
        ("clip00{n} {text}", "an id"),
        ("S00{n}_P0_T0 {text}", "an id"),
        ("a{n}.mp4,{text}", "an id"),
        ("de_DE {text}", "markup"),
        ("{text} (utt-{n})", "an id"),
        ("clip_{n}|{text}|-1.2", "a further column"),
        ("{n} ||| {text} ||| -1.2", "a further column"),
        ("{text} -0.5{n}", "a further column"),
        ("{text},", "a further column"),
        ("▁{text}", "pieces of words"),
        ("{text} to@@ day", "pieces of words"),
        ("{text} to ##day", "pieces of words"),
        ("b'{text}'", "JSON"),
        ("- {text}", "markup"),
        ("{n}、{text}", "an id"),
        ("H-{n}\t-0.31\t{text}", "a further column"),
    ],
)
def test_what_is_not_words_is_refused_and_named(flags, line, seen):
    hyp, ref = (
        "".join(line.format(n=n, text=text) + "\n" for n, text in enumerate(side, 1))
        for side in (HYP, REF)
    )
    assert seen in refusal(evaluate, *flags(hyp, ref)) and seen in refusal(
        evaluate, *flags(hyp, "\n".join(REF))
    )


@pytest.mark.parametrize(
    "start",
    [
        "and now the forecast for tomorrow: ",
        "well, ",
        "20 degrees, ",
        "at 10:30 ",
        '"yes", ',
        "1.5 m ",
    ],
)
def test_sentences_that_begin_alike_are_scored_as_they_are(flags, capsys, start):
    hyp, ref = ([start + text for text in side] for side in (HYP, REF))
    assert score(hyp, ref).items() <= scored(capsys, *flags("\n".join(hyp), "\n".join(ref))).items()


def test_a_table_is_the_way_out_and_a_sentence_is_no_header(flags, capsys):
    table = "video,text\na,Warning: the floor is wet\n"
    assert "--hyp-column" in refusal(evaluate, *flags(*["Warning: the floor is wet"] * 2))
    assert scored(capsys, *flags(table, table))["bleu4"] == pytest.approx(100)
    prose = "\n".join(["you can add sound, video, text, or a picture", "a, b, c, d", *REF])
    assert scored(capsys, *flags(prose, prose))["sentences"] == 5


def test_the_tokenizer_is_sacrebleus_and_shows_in_the_signature(flags, capsys):
    found = scored(capsys, *flags("rain, then snow", "rain , then snow"), "--tokenize", "none")
    assert "tok:none" in found["signature"] and found["bleu1"] < 50
    assert "--tokenize takes" in refusal(evaluate, *flags("a", "a"), "--tokenize", "moses")


def test_a_tokenizer_that_needs_a_package_names_it(flags):
    assert "sacrebleu[ja]" in refusal(evaluate, *flags("a", "a"), "--tokenize", "ja-mecab")


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_a_handful_of_sentences_gives_no_small_p(n):
    found = results(["a b c d"] * n, ["a b c d"] * n, ["w x y z"] * n)["comparison"]
    assert [found[key]["p"] for key in METRICS] == pytest.approx(
        [2 / 2**n] * 5, abs=0.03
    )  # the sign test's


@pytest.mark.parametrize("table", ["id\tprediction\na\train\n", "text\nrain\n"])
def test_an_unknown_header_is_no_sentence(tmp_path, table):
    (tmp_path / "a.tsv").write_text(table)
    assert "starts with a header" in refusal(
        evaluate, "--hyp", tmp_path / "a.tsv", "--ref", tmp_path / "a.tsv"
    )


def test_subtitles_are_refused(flags):
    hyp, ref = (
        "".join(
            f"{n}\n00:00:0{n},000 --> 00:00:0{n},500\n{text}\n\n" for n, text in enumerate(side)
        )
        for side in (HYP, REF)
    )
    assert "holds subtitles" in refusal(evaluate, *flags(hyp, ref))


@pytest.mark.parametrize("separator", ["\t", "|"])
@pytest.mark.parametrize(
    "sentences", [REF, ["good morning", "thank you"], ["今天下雨", "明天有风"]]
)
def test_sentences_before_their_glosses_are_no_names(flags, sentences, separator):
    plain = "".join(f"{text}\n" for text in sentences)
    glossed = "".join(f"{text}{separator}RAIN TODAY\n" for text in sentences)
    for files in ((plain, glossed), (glossed, plain)):
        assert "second column after its sentences, such as 'RAIN" in refusal(
            evaluate, *flags(*files)
        )


@pytest.mark.parametrize("name", ["clip {n}", "my videos/on monday {n}", "on monday {n}.mp4"])
def test_names_may_have_spaces(flags, capsys, name):
    named = "".join(f"{name.format(n=n)}\t{text}\n" for n, text in enumerate(REF))
    assert scored(capsys, *flags(named, "\n".join(REF)))["bleu4"] == pytest.approx(100)


def test_joiners_count_as_the_spaces_that_the_tokenizer_makes_of_them():
    reference = "ما هر روز چای می\u200cنوشیم و نامه\u200cها را"
    perfect = dict.fromkeys(METRICS, 100)
    assert score([reference.replace("\u200c", " ")], [reference]) == pytest.approx(perfect)


def test_a_label_file_holds_references(flags, capsys, tmp_path):
    files = flags("".join(f"c{n}\t{REF[n]}\n" for n in (2, 0, 1)), "")
    labels = {f"test/c{n}": {"text": text} for n, text in enumerate(REF)}
    (tmp_path / "ref").write_bytes(gzip.compress(pickle.dumps(labels)))
    found = scored(capsys, *files)
    assert (found["sentences"], found["bleu4"]) == pytest.approx((3, 100))


@pytest.mark.parametrize("with_names", [True, False])
def test_each_side_has_its_own_column(tmp_path, capsys, with_names):
    rows = [("name", "Reference", "hypothesis", "other"), *zip("abc", REF, HYP, REF, strict=True)]
    table = tmp_path / "predictions.csv"
    table.write_text("".join(",".join(row[not with_names :]) + "\n" for row in rows))
    both = ["--hyp", table, "--ref", table, "--json"]
    columns = ["--ref-column", "reference", "--hyp-column", "hypothesis"]

    found = scored(capsys, *both, *columns, "--compare", table, "--compare-column", "other")
    assert score(HYP, REF).items() <= found.items()
    assert found["comparison"]["bleu4"]["other"] == pytest.approx(100)
    assert "seems to hold the references" in refusal(evaluate, *both, *columns[:3], "reference")


def test_a_column_of_references_is_not_scored_against_itself(tmp_path):
    rows = [("name", "reference", "hypothesis"), *zip("abc", REF, HYP, strict=True)]
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("".join(",".join(row) + "\n" for row in rows))
    for ref in ("a.csv", "b.csv"):
        files = ["--hyp", tmp_path / "a.csv", "--ref", tmp_path / ref]
        assert "--hyp-column" in refusal(evaluate, *files, "--columns", "video=name,text=reference")


def write_rows(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("their_names", ["id", "video"])
def test_two_tables_are_never_paired_by_order_unasked(tmp_path, capsys, their_names):
    shuffled = reversed(list(zip("abc", HYP, strict=True)))
    hyp = write_rows(tmp_path / "hyp.csv", ("id", "prediction"), *shuffled)
    ref = write_rows(tmp_path / "ref.csv", (their_names, "text"), *zip("abc", REF, strict=True))
    files = ["--hyp", hyp, "--hyp-column", "prediction", "--ref", ref, "--json"]
    files += ["--ref-column", "text"] * (their_names == "id")

    assert "hyp.csv has no known column of clip names" in refusal(evaluate, *files)
    for columns, order in {"video=id": HYP, "name=id": HYP, "video=": HYP[::-1]}.items():
        assert score(order, REF).items() <= scored(capsys, *files, "--columns", columns).items()


def test_two_systems_are_paired_by_name_though_the_references_have_none(flags, capsys, tmp_path):
    lines = [f"clip_{n}\t{text}\n" for n, text in enumerate(HYP)]
    (tmp_path / "other").write_text("".join(reversed(lines)))
    found = scored(capsys, *flags("".join(lines), "\n".join(REF)), "--compare", tmp_path / "other")
    assert found["comparison"]["bleu1"]["difference"] == 0


@pytest.mark.parametrize(
    "hyp, ref, cause",
    [
        ("1\train\n0\tsnow\n", "snow\nrain\n", "numbered out of order"),
        ("a\train\nb\tsnow\na\train\n", "rain\nsnow\nrain\n", "a is listed 2 times"),
        ("id\tprediction\na\train\n", "id\treference\na\train\n", "starts with a header"),
        ("prediction\nrain\n", "reference\nrain\n", "with --ref-column"),
        ('a\t"""Stop,"" he said"\nb\train\n', "stop\nrain\n", "a table's quotes"),
    ],
)
def test_lines_that_would_be_miscounted(flags, hyp, ref, cause):
    assert cause in refusal(evaluate, *flags(hyp, ref))


def test_a_tables_quotes_are_never_words(tmp_path, capsys):
    texts = ["well, it rains", *REF]
    ref = tmp_path / "ref.txt"
    ref.write_text("\n".join(texts))
    hyp = write_rows(tmp_path / "hyp.csv", *zip(texts))
    assert "give it a header" in refusal(evaluate, "--hyp", hyp, "--ref", ref)

    write_rows(hyp, ["0"], *zip(texts))  # as pandas writes a column without a name
    assert "--hyp-column" in refusal(evaluate, "--hyp", hyp, "--ref", ref)
    found = scored(capsys, "--hyp", hyp, "--hyp-column", 0, "--ref", ref, "--json")
    assert found["bleu4"] == pytest.approx(100)


def test_split_picks_the_rows_of_both_sides(tmp_path, capsys):
    rows = zip(HYP, REF, ["test", "val", "test"], strict=True)
    table = write_rows(tmp_path / "all.csv", ("ours", "theirs", "split"), *rows)
    files = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "theirs"]
    found = scored(capsys, *files, "--split", "test", "--json")
    assert score(HYP[::2], REF[::2]).items() <= found.items()


TEXTS = [f"it's rain, {'then snow ' * n}today" for n in range(12)]


def written(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@pytest.mark.parametrize("row", ["clips/{}.mp4\t{}", "D-{}\t{}", '{},"{}"'])
def test_numbered_translations_in_another_order_are_refused(tmp_path, capsys, row):
    is_table = "," in row
    ref = ["--ref", written(tmp_path / "ref.txt", TEXTS), "--json"]
    ref += ["--hyp-column", "hyp"] * is_table
    lines = [row.format(n, text) for n, text in enumerate(TEXTS)]
    in_order = written(tmp_path / "a.txt", [",hyp"] * is_table + lines)
    assert scored(capsys, "--hyp", in_order, *ref)["bleu4"] == pytest.approx(100)
    as_text = written(tmp_path / "b.txt", [",hyp"] * is_table + sorted(lines))
    assert "numbered out of order" in refusal(evaluate, "--hyp", as_text, *ref)


@pytest.mark.parametrize(
    "lines, cause",
    [
        ([f'"{text}"' for text in TEXTS[:4]] + ["snow"] * 8, "a table's quotes"),
        ([repr((text,)) for text in TEXTS], "JSON"),
        ([f"\x1b[32m{text}\x1b[0m" for text in TEXTS], "codes"),
        (["it &apos;s rain", *TEXTS[1:]], "codes"),
        ([rf"{text}\n" for text in TEXTS], "codes"),
        ([f"| {text} |" for text in TEXTS], "a further column"),
        ([f"pred {text}" for text in TEXTS], "a label"),
        (["Model output", *TEXTS[1:]], "header"),
        (["# predictions", *TEXTS[1:]], "comment"),
    ],
)
def test_what_a_program_has_left_in_a_file_is_refused(tmp_path, lines, cause):
    hyp, ref = written(tmp_path / "hyp.txt", lines), written(tmp_path / "ref.txt", TEXTS)
    assert cause in refusal(evaluate, "--hyp", hyp, "--ref", ref)


def test_a_split_that_cannot_be_taken_is_refused(tmp_path, capsys):
    table = written(tmp_path / "all.csv", ["subset,hyp,ref", "dev,a,b", "test,c,d"])
    flags = ["--hyp", table, "--hyp-column", "hyp", "--ref", table, "--ref-column", "ref"]
    assert "no column split" in refusal(evaluate, *flags, "--split", "test")
    found = scored(capsys, *flags, "--split", "test", "--columns", "split=subset", "--json")
    assert found["sentences"] == 1


TRUE = ["Am Montag regnet es im Süden", "Später schneit es im Norden", "Das war es für heute"]


@pytest.mark.parametrize("flag", ["--hyp", "--compare"])
def test_a_table_with_two_columns_of_sentences_needs_one_named(tmp_path, capsys, flag):
    rows = [(f"clip{i}", f"{text} .", text) for i, text in enumerate(TRUE)]
    write_rows(tmp_path / "results.csv", ("video", "text", "ours"), *rows)
    plain = written(tmp_path / "ref.txt", TRUE)
    files = {"--hyp": plain, "--ref": plain, flag: tmp_path / "results.csv"}
    flags = [f"{name}={path}" for name, path in files.items()]
    assert f"both text and ours; name the right column with {flag}-column" in refusal(
        evaluate, *flags
    )
    assert scored(capsys, "--json", *flags, f"{flag}-column", "ours")["bleu4"] == pytest.approx(100)


def test_references_may_have_glosses_beside_them_but_no_rival(tmp_path, capsys):
    flags = ["--hyp", written(tmp_path / "hyp.txt", TRUE), "--ref", tmp_path / "ref.csv"]
    rows = [(f"clip{i}", text, "MONTAG REGEN SUED") for i, text in enumerate(TRUE)]
    write_rows(tmp_path / "ref.csv", ("video", "text", "gloss"), *rows)
    assert scored(capsys, "--json", *flags)["bleu4"] == pytest.approx(100)
    for name in ("Ground Truth", "label"):
        write_rows(tmp_path / "ref.csv", ("video", "text", name), *rows)
        assert "--ref-column" in refusal(evaluate, *flags)


@pytest.mark.parametrize("named", ["--hyp", "--ref"])
@pytest.mark.parametrize("names", [["a@2-5", "a@9-11", "a@12-15"], ["anna", "bert", "carl"]])
def test_a_file_without_names_may_be_in_their_order(tmp_path, capsys, named, names):
    nameless = "--ref" if named == "--hyp" else "--hyp"
    lines = [f"{name}\t{text}" for name, text in zip(names, TRUE, strict=True)]
    flags = [named, written(tmp_path / "named.txt", lines[::-1]), nameless, tmp_path / "plain.txt"]
    written(tmp_path / "plain.txt", TRUE)
    assert "sorted by name" in refusal(evaluate, *flags)
    written(tmp_path / "plain.txt", TRUE[::-1])
    assert scored(capsys, "--json", *flags)["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize("column", ["id", "filename", ""])
def test_shuffled_numbers_are_noticed_in_a_column_of_any_name(tmp_path, capsys, column):
    flags = ["--hyp", tmp_path / "hyp.csv", "--hyp-column", "ours"]
    flags += ["--ref", written(tmp_path / "ref.txt", TRUE)]
    rows = [(f"{i}.mp4", text) for i, text in enumerate(TRUE)]
    write_rows(tmp_path / "hyp.csv", (column, "ours"), *rows)
    assert scored(capsys, "--json", *flags)["bleu4"] == pytest.approx(100)
    write_rows(tmp_path / "hyp.csv", (column, "ours"), *reversed(rows))
    assert "numbered out of order" in refusal(evaluate, *flags)


@pytest.mark.parametrize(
    "spoiled",
    [
        *(TRUE[0].encode().decode(name) for name in ("cp1252", "cp850", "mac_roman")),
        TRUE[0].replace("ü", "\ufffd"),
        TRUE[0].replace("ü", "\\u00fc"),
        TRUE[0].replace("Montag", "Mon@@ tag"),
        TRUE[0].replace("Montag", "Mon ##tag"),
        TRUE[0].replace(" ", "Ġ"),
        TRUE[0].replace("ü", "%C3%BC"),
        f"{TRUE[0]}<pad>",
        str([TRUE[0]]),
        "??????",
    ],
)
def test_codes_on_one_side_are_refused_in_a_table_too(tmp_path, capsys, spoiled):
    texts = [spoiled, *TRUE[1:]]
    clean = written(tmp_path / "clean.txt", TRUE)
    table = tmp_path / "spoiled.csv"
    write_rows(table, ("video", "text"), *enumerate(texts))
    for path in (table, written(tmp_path / "spoiled.txt", texts)):
        assert f"{path} holds codes" in refusal(evaluate, "--hyp", path, "--ref", clean)
        assert f"{path} holds codes" in refusal(evaluate, "--hyp", clean, "--ref", path)

    other_table = shutil.copy(table, tmp_path / "other.csv")
    assert scored(capsys, "--json", "--hyp", table, "--ref", other_table)["bleu4"] == pytest.approx(
        100
    )


@pytest.mark.parametrize("line", ["Je suis devant l’école", "„Viel Spaß“", "¿Qué? «Él» sí", "½ °C"])
def test_accents_and_quotes_are_not_taken_for_garbled_text(line):
    assert code_in(line) is None
