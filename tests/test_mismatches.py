"""Files to score that are each fine, and do not belong together."""

import gzip
import json
import pickle
import random
import re
import unicodedata

import pytest
from helpers import call, refusal
from test_scores import TRUE, scored, write_rows, written

import evaluate
from support.scoring.mismatches import mention_chance

WORDS = [
    "regen",
    "schnee",
    "wind",
    "sonne",
    "nebel",
    "morgen",
    "heute",
    "küste",
    "berge",
    "süden",
    "norden",
    "kalt",
    "warm",
]
MANY = [" ".join(random.Random(n).choices(WORDS, k=8)) for n in range(40)]


def flags_for(folder, hypotheses, references):
    hyp = written(folder / "hyp.txt", hypotheses)
    ref = written(folder / "ref.txt", references)
    return ["--json", "--hyp", hyp, "--ref", ref]


@pytest.mark.parametrize(
    "one, other, are_same",
    [
        ("test/{}", "dev/{}", False),
        ("/data/test/{}.mp4", "val/{}", False),
        ("anna/{}.mp4", "bert/{}.mp4", False),
        ("test/anna/{}", "test/bert/{}", False),
        ("val/{}", "dev/{}", True),
        ("test/{}", "videos/{}.mp4", True),
        ("/home/test/{}", "D:\\data\\test\\{}.mp4", True),
        ("/data/anna/{}.mp4", "anna/{}", True),
        ("anna/{}.mp4", "{}", True),
    ],
)
def test_clips_in_other_folders_are_other_clips(tmp_path, capsys, one, other, are_same):
    hypotheses = [f"{one.format(n)}\t{text}" for n, text in enumerate(TRUE)]
    references = [f"{other.format(n)}\t{text}" for n, text in enumerate(TRUE)]
    flags = flags_for(tmp_path, hypotheses[::-1], references)
    if are_same:
        assert scored(capsys, *flags)["bleu4"] == pytest.approx(100)
    else:
        assert "the files name the clips" in refusal(evaluate, *flags)


def test_a_final_period_on_one_side_needs_the_flag(tmp_path, capsys):
    ended = [f"{text} ." for text in TRUE]
    for sides in ((ended, TRUE), (TRUE, ended)):
        flags = flags_for(tmp_path, *sides)
        assert "add --period" in refusal(evaluate, *flags)
        assert scored(capsys, *flags, "--period")["bleu4"] == pytest.approx(100)
    attached = [f"{text}." for text in TRUE]
    call(evaluate, *flags_for(tmp_path, ended, attached))
    printed = capsys.readouterr()
    assert json.loads(printed.out)["bleu4"] == pytest.approx(100)
    assert "lowers ROUGE-L" in printed.err


def test_references_without_names_may_follow_the_other_system(tmp_path, capsys):
    named = [f"{random.Random(n).getrandbits(32):x}.mp4\t{text}" for n, text in enumerate(MANY)]
    swapped = named[10:20] + named[:10] + named[20:]
    flags = [*flags_for(tmp_path, swapped, MANY), "--compare", written(tmp_path / "b.txt", named)]
    assert "two orders" in refusal(evaluate, *flags)
    flags = [*flags_for(tmp_path, named, MANY), "--compare", written(tmp_path / "b.txt", swapped)]
    assert scored(capsys, *flags)["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize(
    "hypotheses, doubt",
    [
        (MANY, "the same as the references"),
        ([text.replace("regen", "<unk>") for text in MANY], ""),
        ([MANY[0] + " k?ste", *MANY[1:]], "have a code such as 'k?s'"),
        ([f"sos {text}" for text in MANY], "have 'sos', and none of the references"),
        ([text.replace("ü", "") for text in MANY], "of the references have 'ü', and none"),
        ([f"{text}..." if n % 4 == 1 else text for n, text in enumerate(MANY)], "have '…'"),
        (MANY[:25] + [""] * 15, "no translation for 15 of the 40"),
        (MANY[::-1], "no better than others"),
        (MANY[:10] + MANY[20:30] + MANY[10:20] + MANY[30:], "matches other references"),
        (MANY[:30] + MANY[31:38] + [MANY[0]] + MANY[38:], "From about sentence 31"),
        (MANY[:4] + ["", ""] + MANY[4:12] + MANY[14:], "From about sentence 7"),
    ],
)
def test_a_doubt_is_named(tmp_path, capsys, hypotheses, doubt):
    call(evaluate, *flags_for(tmp_path, hypotheses, MANY))
    said = capsys.readouterr().err
    assert doubt in said and bool(said) == bool(doubt)


def test_a_tokenizers_marks_on_both_sides_never_count_as_matches(tmp_path):
    rows = [(f"de_DE {text}", f"de_DE {text} morgen") for text in TRUE]
    write_rows(tmp_path / "both.csv", ("ours", "true"), *rows)
    hyp = ["--hyp", tmp_path / "both.csv", "--hyp-column", "ours"]
    ref = ["--ref", tmp_path / "both.csv", "--ref-column", "true"]
    assert "codes such as 'de_DE'" in refusal(evaluate, *hyp, *ref)


def test_a_flag_that_cannot_be_followed_is_refused(tmp_path, capsys):
    labels = {f"clip{n}": {"text": text, "gloss": "REGEN"} for n, text in enumerate(TRUE)}
    (tmp_path / "labels.dev").write_bytes(gzip.compress(pickle.dumps(labels)))
    write_rows(tmp_path / "dev.csv", ("video", "text"), *enumerate(TRUE))
    hyp = ["--json", "--hyp", written(tmp_path / "hyp.txt", TRUE)]
    for name in ("dev.csv", "labels.dev"):
        flags = [*hyp, "--ref", tmp_path / name]
        assert "named for the dev split" in refusal(evaluate, *flags, "--split", "test")
        assert scored(capsys, *flags, "--split", "val")["sentences"] == 3
    assert "only its field text" in refusal(evaluate, *flags, "--ref-column", "gloss")
    assert "only its field text" in refusal(evaluate, *flags, "--columns", "text=gloss")


def test_naming_a_layouts_own_column_changes_nothing(tmp_path, capsys):
    rows = [(f"clip{n}", f"clip{n}/1/*.png", text) for n, text in enumerate(TRUE)]
    write_rows(tmp_path / "ref.csv", ("name", "video", "translation"), *rows)
    hyp = written(tmp_path / "hyp.txt", [f"{name}\t{text}" for name, _, text in rows])
    flags = ["--json", "--hyp", hyp, "--ref", tmp_path / "ref.csv"]
    assert scored(capsys, *flags, "--ref-column", "translation") == scored(capsys, *flags)


def test_an_empty_translation_counts_in_a_table_of_one_column(tmp_path, capsys):
    texts = [TRUE[0], "", TRUE[2]]
    flags = flags_for(tmp_path, texts, TRUE)
    write_rows(tmp_path / "hyp.csv", ["ours"], *zip(texts))
    table = ["--hyp", tmp_path / "hyp.csv", "--hyp-column", "ours"]
    as_table = scored(capsys, *table, "--json", "--ref", tmp_path / "ref.txt")
    assert as_table == scored(capsys, *flags)


@pytest.mark.parametrize("line", [f"b {TRUE[1]}", TRUE[1], "今天下雨了"])
def test_a_line_without_its_tab_is_no_empty_translation(tmp_path, capsys, line):
    lines = [f"a\t{TRUE[0]}", line, f"c\t{TRUE[2]}"]
    assert "a name and a tab" in refusal(evaluate, *flags_for(tmp_path, lines, TRUE))
    lines[1] = "b"
    assert scored(capsys, *flags_for(tmp_path, lines, TRUE))["rouge_l"] == pytest.approx(200 / 3)


def test_no_sentence_gets_a_second_period(tmp_path):
    attached = [f"{text}." for text in TRUE]
    chinese = ["今天下雨。", "明天下雪。", "风很大。"]
    for sides in ((attached, TRUE), (TRUE, attached), (chinese, chinese)):
        assert "add a second" in refusal(evaluate, *flags_for(tmp_path, *sides), "--period")


def test_a_table_is_scored_one_split_at_a_time(tmp_path, capsys):
    rows = zip(TRUE, TRUE, ["train", "test", "test"], strict=True)
    write_rows(tmp_path / "all.csv", ("ours", "true", "split"), *rows)
    flags = ["--json", "--hyp", tmp_path / "all.csv", "--hyp-column", "ours"]
    flags += ["--ref", tmp_path / "all.csv", "--ref-column", "true"]
    assert "holds test and train; choose one" in refusal(evaluate, *flags)
    assert "no dev rows" in refusal(evaluate, *flags, "--split", "val")
    assert scored(capsys, *flags, "--split", "test")["sentences"] == 2


@pytest.mark.parametrize("missing", ["#N/A", "nan", "NA", "None", "null"])
def test_a_missing_reference_is_no_sentence(tmp_path, missing):
    flags = flags_for(tmp_path, TRUE, [TRUE[0], missing, TRUE[2]])
    assert f"has {missing} in the place of a sentence" in refusal(evaluate, *flags)


def test_a_comment_is_no_sentence(tmp_path):
    lines = ["# test set", *TRUE]
    assert "has a comment" in refusal(evaluate, *flags_for(tmp_path, lines, lines))


def results_table(folder, third_column, cells, name="results.csv"):
    texts = [*TRUE, TRUE[0]]
    write_rows(
        folder / name, ("ours", "true", third_column), *zip(texts, texts, cells, strict=True)
    )
    hyp = ["--hyp", folder / name, "--hyp-column", "ours"]
    return ["--json", *hyp, "--ref", folder / name, "--ref-column", "true"]


def test_a_column_of_splits_may_have_any_name(tmp_path, capsys):
    splits = ["dev", "Test", "test", "test"]
    flags = results_table(tmp_path, "subset", splits)
    assert "--columns split=subset and --split" in refusal(evaluate, *flags)
    assert scored(capsys, *flags, "--columns", "split=subset", "--split", "test")["sentences"] == 3
    assert scored(capsys, *results_table(tmp_path, "was", splits, "test.csv"))["sentences"] == 4


def test_an_id_is_scored_once(tmp_path, capsys):
    flags = results_table(tmp_path, "sample_id", "abca")
    assert "lists the sample_id a 2 times" in refusal(evaluate, *flags)
    for column, cells in (("id", "abcd"), ("frames", "1231"), ("signer_id", "aaba")):
        assert scored(capsys, *results_table(tmp_path, column, cells))["sentences"] == 4


@pytest.mark.parametrize("wrapped", ["<sos> {}", "{}<|im_end|>", "[CLS] {} [SEP]", "('{}',)"])
def test_a_mark_on_every_sentence_of_a_table_is_refused(tmp_path, wrapped):
    texts = [wrapped.format(text) for text in TRUE]
    write_rows(tmp_path / "both.csv", ("ours", "true"), *zip(texts, texts, strict=True))
    hyp = ["--hyp", tmp_path / "both.csv", "--hyp-column", "ours"]
    ref = ["--ref", tmp_path / "both.csv", "--ref-column", "true"]
    assert "starts or ends with" in refusal(evaluate, *hyp, *ref)


@pytest.mark.parametrize(
    "texts, doubt",
    [
        ([f"{text} ." for text in MANY], ""),
        ([f"startseq {text}" for text in MANY], "starts with 'startseq'"),
        ([f"{text} EOS" for text in MANY[:3]], "ends with 'EOS'"),
        ([f"{'x' * n}y {text}" for n, text in enumerate(MANY)], "remove any id"),
        (["Gold sentences", *MANY], "The first line of"),
        ([*MANY, "Total"], "The last line of"),
        (["regen", *MANY, "Bye!"], ""),
        (["/n".join(MANY)], "give each clip a line"),
        (MANY * 3, "is there 3 times"),
        ([*MANY, "40"], "no sentences, as '40'"),
        ([*MANY[:9], "==> b.txt <==", *MANY[9:]], "no sentences, as '==>"),
        (MANY + MANY[:2], "2 of its first sentences"),
        ([(MANY + MANY[:2])[i] for rank in range(3) for i in range(rank, 42, 3)], "2 of its first"),
        (MANY[:5] + MANY, "From sentence 6"),
    ],
)
def test_what_may_be_no_reference_is_named(tmp_path, capsys, texts, doubt):
    call(evaluate, *flags_for(tmp_path, texts, texts))
    same, *said = capsys.readouterr().err.splitlines()
    assert "the same as the references" in same
    assert doubt in "".join(said) and bool(said) == bool(doubt)


def test_the_rule_of_a_markdown_table_is_no_row(tmp_path, capsys):
    rows = ["| ours | true |", "|:-----|-----:|", *(f"| {text} | {text} |" for text in TRUE)]
    table = written(tmp_path / "both.md", rows)
    flags = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "true"]
    assert scored(capsys, "--json", *flags)["sentences"] == len(TRUE)


def test_shuffled_lines_are_nearly_always_named(capsys):
    words = [set(text.split()) for text in MANY]
    for seed in range(100):
        mention_chance(random.Random(seed + 1).sample(words, 40), words, "shuffled")
    assert capsys.readouterr().err.count("no better than others") >= 97


def test_a_system_without_names_may_follow_the_other(tmp_path, capsys):
    names = [f"{random.Random(n).getrandbits(32):x}.mp4" for n in range(40)]
    named = [f"{name}\t{text}" for name, text in zip(names, MANY, strict=True)]
    flags = [*flags_for(tmp_path, named[::-1], named), "--compare"]
    assert "order of --hyp" in refusal(evaluate, *flags, written(tmp_path / "b.txt", MANY[::-1]))
    assert scored(capsys, *flags, written(tmp_path / "b.txt", MANY))["sentences"] == 40


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
def test_a_quotation_swallows_no_rows(tmp_path, capsys, separator):
    def flags(*rows):
        lines = [separator.join(row) for row in [("video", "text"), *rows]]
        table = written(tmp_path / "a.csv", lines)
        return ["--json", "--hyp", written(tmp_path / "hyp.txt", TRUE[:2]), "--ref", table]

    speech = [
        ("a", '"It rains, he said.'),
        ("b", "Stay in."),
        ("c", 'Sleep."'),
        ("d", "He said so."),
    ]
    cause = "a.csv has 4" if separator == "\t" else "row 2: a quote"  # tabs need no quotes
    assert cause in refusal(evaluate, *flags(*speech))
    assert scored(capsys, *flags(("a", '"Well, yes,\nit rains."'), ("b", "No.")))["sentences"] == 2


@pytest.mark.parametrize("whole, apart", [("didn't", "did n't"), ("well-known", "well - known")])
def test_a_tokenizers_spaces_are_named(tmp_path, capsys, whole, apart):
    sides = [[text.replace("regen", word) for text in MANY] for word in (whole, apart)]
    for hypotheses, references in (sides, sides[::-1]):
        call(evaluate, *flags_for(tmp_path, hypotheses, references))
        assert f"spaces as in {apart!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line, cause",
    [
        ("{0:<70}{0}", "a further column"),
        ("{}_x000D_", "codes"),
        ("{}^M", "codes"),
        ("{}. .", "codes"),
        ("{}..", "codes"),
        ("it''s {}", "codes"),
        ("{} it&#x27;s so", "codes"),
        ('say \\"{}', "codes"),
    ],
)
def test_padded_columns_and_shown_line_ends_are_refused(tmp_path, line, cause):
    lines = [line.format(text) for text in TRUE]
    assert cause in refusal(evaluate, *flags_for(tmp_path, lines, lines))


def test_a_heading_in_both_files_is_named(tmp_path, capsys):
    hypotheses = [text.rpartition(" ")[0] for text in MANY]
    for line, is_named in (("Signer B", True), ("regen heute", False)):
        sides = [[*texts[:9], line, *texts[9:]] for texts in (hypotheses, MANY)]
        call(evaluate, *flags_for(tmp_path, *sides))
        assert ("share the line" in capsys.readouterr().err) == is_named


def test_a_second_reference_is_not_passed_over(tmp_path):
    flags = flags_for(tmp_path, TRUE, TRUE)
    assert "--ref takes one file" in refusal(evaluate, *flags, f"--ref={tmp_path / 'hyp.txt'}")


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize(
    "true, other",
    [("Regen", "regen"), ("it's", "it’s"), ("regen", "re\xadgen"), ("süß", "suss"), ("a", "``a")],
)
def test_a_word_that_is_only_spelled_otherwise_is_named(tmp_path, capsys, count, true, other):
    sides = [[f"{text} {word} {text}" for text in MANY[:count]] for word in (other, true)]
    sides = [[text.replace("küste", "see").replace("süden", "ost") for text in s] for s in sides]
    call(evaluate, *flags_for(tmp_path, *sides))
    assert f"{other!r} for the references' {true!r}" in capsys.readouterr().err


@pytest.mark.parametrize("padded", ["{} <unk> <unk> <unk>", "{}!!!!", "<unk><unk><unk> {}"])
def test_padding_is_not_scored(tmp_path, padded):
    lines = [padded.format(text) if n % 8 else text for n, text in enumerate(MANY)]
    assert "hold padding" in refusal(evaluate, *flags_for(tmp_path, lines, lines))


def test_a_table_of_results_is_not_scored_by_its_references(tmp_path):
    rows = [f"c{n},{text},{'regen' if n < 5 else ''}" for n, text in enumerate(MANY)]
    table = written(tmp_path / "pred.csv", ["video,text,prediction", *rows])
    references = written(tmp_path / "ref.txt", ["mended", *MANY[1:]])
    assert "seems to hold the references" in refusal(evaluate, "--hyp", table, "--ref", references)


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--compare", ""], "--compare is empty"),
        (["--compare="], "--compare is empty"),
        (["--hyp", "other.txt"], "--hyp takes one file"),
        (["--checkpoint", "best.safetensors"], "does not go with --hyp"),
    ],
)
def test_no_flag_is_passed_over(tmp_path, more, cause):
    assert cause in refusal(evaluate, *flags_for(tmp_path, TRUE, TRUE), *more)


@pytest.mark.parametrize("splits", ["training testing", "train eval", "my_dev my_test"])
def test_splits_are_known_under_other_names(tmp_path, splits):
    rows = [(splits.split()[n % 2], text, text) for n, text in enumerate(MANY)]
    write_rows(table := tmp_path / "test_results.csv", ("mode", "ours", "true"), *rows)
    flags = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "true"]
    assert "--columns split=mode" in refusal(evaluate, *flags)


def test_split_is_not_passed_over_for_text_files(tmp_path, capsys):
    named = [f"{'test' if n else 'dev'}/{n}\t{text}" for n, text in enumerate(MANY)]
    assert "hold dev/0" in refusal(evaluate, *flags_for(tmp_path, named, MANY), "--split", "test")
    flags = flags_for(tmp_path, named[1:], MANY[1:])
    assert scored(capsys, *flags, "--split", "test")["sentences"] == len(MANY) - 1


def test_an_uneven_list_of_candidates_is_named(tmp_path, capsys):
    texts = [text for n, text in enumerate(MANY) for _ in range(2 + n % 2)]
    call(evaluate, *flags_for(tmp_path, texts, texts))
    assert "Only 40 of the 100 sentences" in capsys.readouterr().err


def test_title_case_is_named(tmp_path, capsys):
    references = [text.capitalize() for text in MANY]
    call(evaluate, *flags_for(tmp_path, [text.title() for text in MANY], references))
    assert "count as wrong" in capsys.readouterr().err


def test_a_systems_own_capitals_and_commas_raise_no_doubt(tmp_path, capsys):
    references = [f"{text.capitalize()}, kalt." for text in MANY]
    hypotheses = [f"Also {text}, kalt{'!' if n == 3 else '.'}" for n, text in enumerate(MANY)]
    call(evaluate, *flags_for(tmp_path, hypotheses, references))
    assert "count as wrong" not in capsys.readouterr().err


@pytest.mark.parametrize("wrapped, kind", [("Output: {}", "a label"), ('"{}"', "quotes")])
def test_what_only_some_lines_hold_is_named(tmp_path, capsys, wrapped, kind):
    some = [wrapped.format(text) if n % 10 == 5 else text for n, text in enumerate(MANY)]
    for sides, name in (((some, MANY), "hyp"), ((MANY, some), "ref")):
        call(evaluate, *flags_for(tmp_path, *sides))
        assert f"{name}.txt seem to hold {kind}" in capsys.readouterr().err


@pytest.mark.parametrize("end", [",clip_{}", ";{}", ",Signer{},test", " take{}", " {}"])
def test_an_id_after_each_sentence_is_refused(tmp_path, end):
    lines = [text + end.format(n) for n, text in enumerate(MANY)]
    assert "hold an id" in refusal(evaluate, *flags_for(tmp_path, lines, lines))


def test_a_missing_translation_is_no_word(tmp_path):
    flags = flags_for(tmp_path, [TRUE[0], "nan", TRUE[2]], TRUE)
    assert "leave it empty" in refusal(evaluate, *flags)


def test_tables_from_excel_may_be_joined(tmp_path, capsys):
    parts = [f"\ufeffours,true\n{text},{text}\n" for text in TRUE]
    table = written(tmp_path / "both.csv", parts)
    flags = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "true"]
    assert scored(capsys, "--json", *flags)["sentences"] == len(TRUE)


@pytest.mark.parametrize("count", [3, 10])
def test_a_few_lines_in_another_order_are_named(tmp_path, capsys, count):
    for step in (1, -1):
        call(evaluate, *flags_for(tmp_path, MANY[:count][::step], MANY[:count]))
        assert ("check the order" in capsys.readouterr().err) == (step == -1)


def test_scores_beside_the_sentences_are_no_times(tmp_path, capsys):
    rows = [(f"{n}.mp4", text, 9 - n, 0.5 + n) for n, text in enumerate(TRUE)]
    write_rows(tmp_path / "a.csv", ("video", "text", "bleu", "other"), *rows)
    flags = [*flags_for(tmp_path, TRUE, TRUE), "--ref-column", "text"]
    flags[flags.index("--ref") + 1] = tmp_path / "a.csv"
    assert scored(capsys, *flags)["sentences"] == len(TRUE)


def test_a_mistyped_column_is_named(tmp_path):
    flags = results_table(tmp_path, "id", "abcd")
    message = refusal(evaluate, *flags, "--hyp-column", "our")
    assert "has no column our; it has ours, true, id" in message


def test_a_name_before_spaces_is_refused(tmp_path):
    lines = [f"dev/00{n} {text}" for n, text in enumerate(TRUE)]
    assert "hold an id" in refusal(evaluate, *flags_for(tmp_path, lines, TRUE))


@pytest.mark.parametrize("batch", [2, 4])
def test_lines_that_two_ranks_have_gathered_are_named(tmp_path, capsys, batch):
    texts = [" ".join(f"{word}{chr(97 + n)}" for word in WORDS[:5]) for n in range(24)]
    starts = range(0, 24, 2 * batch)
    gathered = [texts[i + rank + 2 * k] for i in starts for rank in (0, 1) for k in range(batch)]
    call(evaluate, *flags_for(tmp_path, gathered, texts))
    assert "far better than their own" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["Loading checkpoint shards...", "Evaluation finished."])
def test_a_line_of_a_log_in_both_files_is_named(tmp_path, capsys, line):
    hypotheses = [f"{text} warm" for text in MANY]
    call(evaluate, *flags_for(tmp_path, *([*x[:9], line, *x[9:]] for x in (hypotheses, MANY))))
    assert "share the line" in capsys.readouterr().err


def test_a_tsv_of_one_column_may_have_commas(tmp_path, capsys):
    texts = [f"ja, {text}" for text in MANY]
    flags = flags_for(tmp_path, texts, texts)
    flags[2] = written(tmp_path / "hyp.tsv", ["prediction", *texts])
    assert scored(capsys, *flags, "--hyp-column", "prediction")["bleu4"] == pytest.approx(100)


def test_the_references_as_the_other_system_are_named(tmp_path, capsys):
    flags = flags_for(tmp_path, [f"{text} warm" for text in MANY], MANY)
    call(evaluate, *flags, "--compare", tmp_path / "ref.txt")
    assert "the same as the references" in capsys.readouterr().err


def test_a_column_of_splits_may_spell_them_in_many_ways(tmp_path):
    splits = ["train", "training", "val", "dev", "test", "testing"]
    rows = [(text, splits[n % 6]) for n, text in enumerate(MANY)]
    flags = flags_for(tmp_path, MANY, MANY)
    flags[4] = write_rows(tmp_path / "all.csv", ("gold", "part"), *rows)
    assert "split=part" in refusal(evaluate, *flags, "--ref-column", "gold")


def test_two_lines_that_are_glued_together_are_refused(tmp_path):
    lines = [f"clip{n}\t{text}" for n, text in enumerate(MANY)]
    lines[9:11] = [lines[9] + lines[10]]
    assert "clip9 in" in refusal(evaluate, *flags_for(tmp_path, lines, lines))


def test_split_is_not_passed_over_for_names_that_start_with_one(tmp_path):
    lines = [f"{('train', 'test')[n % 2]}_{n}\t{text}" for n, text in enumerate(MANY)]
    assert "train_0" in refusal(evaluate, *flags_for(tmp_path, lines, lines), "--split", "test")


def test_a_name_may_have_its_accent_written_apart(tmp_path, capsys):
    sides = [
        [f"{cafe}{n}\t{x}" for n, x in enumerate(MANY)] for cafe in ("caf\u00e9", "cafe\u0301")
    ]
    assert scored(capsys, *flags_for(tmp_path, *sides))["sentences"] == len(MANY)


@pytest.mark.parametrize("error", ["#ERROR!", "#DIV/0!", "#¿NOMBRE?", "#ЗНАЧ!"])
def test_any_error_of_a_spreadsheet_is_no_sentence(tmp_path, error):
    assert error in refusal(evaluate, *flags_for(tmp_path, MANY, [*MANY[:-1], error]))


@pytest.mark.parametrize("mark", ["<unk>", "<UNK>", "[UNK]", "⁇"])
def test_unknown_words_never_match_each_other(tmp_path, mark):
    decoded = [MANY[0].replace(MANY[0].split()[3], mark), *MANY[1:]]
    assert "not decoded tokens" in refusal(evaluate, *flags_for(tmp_path, decoded, decoded))


def test_sentences_that_were_cut_off_in_print_are_refused(tmp_path):
    cut = [text if len(text) <= 47 else f"{text[:44]}..." for text in MANY]
    for sides in ((cut, cut), (cut, MANY), (MANY, cut)):
        assert "cut off at 47 characters" in refusal(evaluate, *flags_for(tmp_path, *sides))


def test_files_that_were_sorted_each_on_its_own_are_named(tmp_path, capsys):
    hypotheses = [text.rpartition(" ")[0] for text in MANY]
    call(evaluate, *flags_for(tmp_path, hypotheses, MANY))
    assert "alphabetical" not in capsys.readouterr().err
    call(evaluate, *flags_for(tmp_path, sorted(hypotheses), sorted(MANY)))
    assert "alphabetical" in capsys.readouterr().err


@pytest.mark.parametrize(
    "hypotheses, references, doubt",
    [
        (MANY + MANY[-1:] * 3, MANY + MANY[-1:] * 3, "ends with the same sentence 4 times"),
        ([MANY[0] + " <pad>" * 99, *MANY[1:]], MANY, "have a code such as '<pad>'"),
        (MANY, [text[:45] for text in MANY], "of the references have about 45 characters"),
        ([text[:45] for text in MANY], MANY, "hyp.txt have about 45 characters"),
    ],
)
def test_what_a_batch_or_a_column_did_is_named(tmp_path, capsys, hypotheses, references, doubt):
    call(evaluate, *flags_for(tmp_path, hypotheses, references))
    assert doubt in capsys.readouterr().err


@pytest.mark.parametrize(
    "texts, kind",
    [
        ([" ".join(text.replace(" ", "")) for text in MANY], "pieces of words"),
        ([f"“{text}”" for text in MANY], "quotes"),
        ([f"„{text}“" for text in MANY], "quotes"),
        ([f"`{text}`" for text in MANY], "quotes"),
    ],
)
def test_single_letters_and_curly_quotes_never_count_as_matches(tmp_path, texts, kind):
    assert f"hold {kind}" in refusal(evaluate, *flags_for(tmp_path, texts, texts))


def test_two_tables_without_names_are_paired_if_both_list_the_references(tmp_path, capsys):
    for name in ("a.csv", "b.csv"):
        write_rows(tmp_path / name, ("ours", "true"), *zip(MANY, MANY, strict=True))
    hyp = ["--hyp", tmp_path / "a.csv", "--hyp-column", "ours"]
    ref = ["--ref", tmp_path / "b.csv", "--ref-column", "true"]
    assert scored(capsys, "--json", *hyp, *ref)["bleu4"] == pytest.approx(100)

    write_rows(tmp_path / "b.csv", ("ours", "true"), *zip(MANY, MANY[::-1], strict=True))
    assert "no known column of clip names" in refusal(evaluate, *hyp, *ref)


def test_a_double_spaced_file_gives_the_plain_files_score(tmp_path, capsys):
    double_spaced = [f"{text}\n" for text in MANY]
    assert scored(capsys, *flags_for(tmp_path, double_spaced, MANY))["bleu4"] == pytest.approx(100)
    flags = flags_for(tmp_path, double_spaced[1:], MANY)
    assert "39 sentences and 39 empty lines" in refusal(evaluate, *flags)


@pytest.mark.parametrize("label, every", [("Sample {}", 1), ("Processing batch {} of 5", 8)])
def test_lines_that_count_the_sentences_are_named(tmp_path, capsys, label, every):
    lines = []
    for n, sentence in enumerate(MANY):
        if n % every == 0:
            lines.append(label.format(n))
        lines.append(sentence)
    call(evaluate, *flags_for(tmp_path, lines, lines))
    assert f"{40 // every} lines of {tmp_path / 'ref.txt'} count up" in capsys.readouterr().err

    degrees = [f"es wird {n} grad" for n in (3, 9, 12, 4)] + MANY
    call(evaluate, *flags_for(tmp_path, degrees, degrees))
    assert "count up" not in capsys.readouterr().err


def test_a_title_in_common_words_is_named(tmp_path, capsys):
    sentences = ["the wind turns", "rain for the north"]
    hypotheses = ["Model output for the test set", *sentences]
    call(evaluate, *flags_for(tmp_path, hypotheses, ["Ground truth for the test set", *sentences]))
    assert "no sentences, as 'Ground truth for" in capsys.readouterr().err


def test_speakers_names_before_the_sentences_are_refused(tmp_path):
    lines = [f"{['Anna', 'Ben'][n % 2]} - {sentence}" for n, sentence in enumerate(MANY)]
    assert "hold a label, such as 'Anna - '" in refusal(
        evaluate, *flags_for(tmp_path, lines, lines)
    )


def test_quotes_that_a_table_has_doubled_are_refused(tmp_path):
    lines = [f'ein ""sturm"" {sentence}' for sentence in MANY[:5]] + MANY[5:]
    assert 'codes such as \'""sturm""\'' in refusal(evaluate, *flags_for(tmp_path, lines, MANY))


def test_words_that_a_tokenizer_has_split_are_named(tmp_path, capsys):
    call(evaluate, *flags_for(tmp_path, [line.replace("ü", "ü ") for line in MANY], MANY))
    assert "only one has spaces as in" in capsys.readouterr().err


@pytest.mark.parametrize("token", ["<|im_end|>", "<extra_id_0>", "</think>", "dtype: object"])
def test_a_special_token_on_one_line_is_named(tmp_path, capsys, token):
    call(evaluate, *flags_for(tmp_path, [f"{MANY[0]} {token}", *MANY[1:]], MANY))
    assert f"have a code such as {token!r}" in capsys.readouterr().err


@pytest.mark.parametrize("changed, is_named", [(12, True), (6, False)])
def test_traditional_characters_beside_simplified_are_named(tmp_path, capsys, changed, is_named):
    references = [f"我们{chr(0x4F00 + n)}{chr(0x6000 + n)}" for n in range(40)]
    hypotheses = [line.replace("们", "們") for line in references[:changed]] + references[changed:]
    call(evaluate, *flags_for(tmp_path, hypotheses, references))
    assert ("have '們', and none" in capsys.readouterr().err) == is_named


def test_decomposed_letters_are_not_taken_for_another_order(tmp_path, capsys):
    references = [f"{chr(0xAC40 - n)} {chr(0xB000 + n)}" for n in range(40)]
    decomposed = [unicodedata.normalize("NFD", line) for line in references]
    call(evaluate, *flags_for(tmp_path, decomposed, references))
    assert "order" not in capsys.readouterr().err


def test_flags_that_only_a_model_would_use_are_named(tmp_path, capsys):
    flags = flags_for(tmp_path, MANY, MANY)
    call(evaluate, *flags, "--lang", "de")
    assert "Unused" not in capsys.readouterr().err
    call(evaluate, *flags, "--beams", 4, "--out", tmp_path)
    assert "Unused: --out, --beams." in capsys.readouterr().err


@pytest.mark.parametrize(
    "hyp, ref, is_named",
    [
        ("references.txt", "predictions.txt", True),
        ("test.ref.txt", "test.txt", True),
        ("a.txt", "hypotheses.txt", True),
        ("test.txt", "test.ref.txt", False),
        ("output_refined.txt", "output_gold.txt", False),
        ("a.txt", "b.txt", False),
    ],
)
def test_files_that_are_named_the_other_way_round_are_named(tmp_path, capsys, hyp, ref, is_named):
    call(evaluate, "--hyp", written(tmp_path / hyp, MANY), "--ref", written(tmp_path / ref, MANY))
    assert ("swapped" in capsys.readouterr().err) == is_named


def test_a_limit_on_one_sides_words_is_named(tmp_path, capsys):
    whole = [text + " warm" * (n % 4) for n, text in enumerate(MANY)]
    cut = [" ".join(text.split()[:4]) for text in whole]
    for sides, is_named in (((cut, whole), True), ((whole, cut), True), ((MANY, MANY), False)):
        call(evaluate, *flags_for(tmp_path, *sides))
        assert ("words, and none has more" in capsys.readouterr().err) == is_named


def test_a_word_in_the_place_of_sentences_is_named(tmp_path, capsys):
    filled = ["TODO" if n % 10 == 5 else text for n, text in enumerate(MANY)]
    for sides in ((filled, MANY), (MANY, filled)):
        call(evaluate, *flags_for(tmp_path, *sides))
        assert "are 'TODO'" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["**{}**", '="{}"', "RAIN NORTH DAY -> {}"])
def test_bold_formulas_and_glosses_are_refused(tmp_path, line):
    lines = [line.format(text) for text in MANY]
    assert re.search(
        "starts or ends|a label", refusal(evaluate, *flags_for(tmp_path, lines, lines))
    )


def test_a_word_between_all_the_lines_is_named(tmp_path, capsys):
    sides = [[f"assistant\n{text}{end}" for text in MANY] for end in (" warm", "")]
    call(evaluate, *flags_for(tmp_path, *sides))
    assert "share the line 'assistant'" in capsys.readouterr().err


def test_a_header_among_the_lines_is_named(tmp_path, capsys):
    sides = [[*MANY[:9], word, *MANY[9:]] for word in ("prediction", "reference")]
    call(evaluate, *flags_for(tmp_path, *sides))
    assert "no sentences, as 'reference'" in capsys.readouterr().err


def test_translations_that_hold_their_references_are_named(tmp_path, capsys):
    both = [f"{text} {other}" for text, other in zip(MANY, MANY[::-1], strict=True)]
    call(evaluate, *flags_for(tmp_path, both, MANY))
    assert "hold their whole reference" in capsys.readouterr().err


def test_parts_of_one_video_are_not_paired_against_their_ids(tmp_path, capsys):
    rows = [f"talk.mp4,part{n},{text}" for n, text in enumerate(MANY)]
    hyp = written(tmp_path / "a.csv", ["video,id,text", rows[1], rows[0], *rows[2:]])
    ref = written(tmp_path / "b.csv", ["video,id,text", *rows])
    flags = ["--json", "--hyp", hyp, "--hyp-column", "text", "--ref", ref]
    assert "in two orders" in refusal(evaluate, *flags)
    assert scored(capsys, *flags, "--columns", "name=id")["bleu4"] == pytest.approx(100)


def test_a_table_that_is_named_for_two_splits_is_not_taken_for_one(tmp_path):
    rows = [f"{n}.mp4,{text},{n % 2}" for n, text in enumerate(MANY)]
    ref = written(tmp_path / "val_and_test.csv", ["video,text,is_test", *rows])
    flags = ["--hyp", written(tmp_path / "hyp.txt", MANY), "--ref", ref, "--split", "test"]
    assert "has no column split" in refusal(evaluate, *flags)


@pytest.mark.parametrize("start", [",", ",,", ". "])
def test_an_empty_first_cell_is_refused(tmp_path, start):
    lines = [start + text for text in MANY]
    assert "a further column" in refusal(evaluate, *flags_for(tmp_path, lines, lines))


@pytest.mark.parametrize("other_order", ["names", "references"])
def test_a_column_in_another_order_shows_a_wrong_pairing(tmp_path, other_order):
    names = [f"{n}.mp4" for n in range(len(MANY))]
    cells = names if other_order == "names" else MANY
    rows = zip(names, MANY, MANY, [cells[1], cells[0], *cells[2:]], strict=True)
    table = written(tmp_path / "a.csv", ["video,ours,theirs,other", *map(",".join, rows)])
    flags = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "theirs"]
    assert "in two orders" in refusal(evaluate, *flags)


def test_a_few_labels_before_the_sentences_are_named(tmp_path, capsys):
    lines = [f"{('anna', 'ben')[n % 2]} {'x' * (n + 1)} {text}" for n, text in enumerate(MANY)]
    call(evaluate, *flags_for(tmp_path, lines, lines))
    assert "starts with 'anna' or 'ben'" in capsys.readouterr().err


def test_the_header_of_a_short_file_is_named(tmp_path, capsys):
    call(evaluate, *flags_for(tmp_path, ["generated", *MANY[:8]], ["original", *MANY[:8]]))
    assert "'original', is unlike the others" in capsys.readouterr().err


def test_a_system_may_confuse_two_clips(tmp_path, capsys):
    rows = zip([MANY[1], MANY[0], *MANY[2:]], MANY, strict=True)
    table = written(tmp_path / "a.csv", ["ours,theirs", *map(",".join, rows)])
    flags = ["--hyp", table, "--hyp-column", "ours", "--ref", table, "--ref-column", "theirs"]
    assert scored(capsys, "--json", *flags)["sentences"] == len(MANY)


@pytest.mark.parametrize(
    "line, is_named",
    [
        ("RuntimeError: CUDA out of memory", True),
        (" 50%|#####     | 6/12", True),
        ("0", True),
        ("regen wind 1.13s", True),
        ("regen, <unk> wind!", False),
    ],
)
def test_a_programs_line_among_the_translations_is_named(tmp_path, capsys, line, is_named):
    hypotheses = [*MANY[:4], line, *MANY[5:12]]
    call(evaluate, *flags_for(tmp_path, hypotheses, MANY[:12]))
    assert ("signs that no reference has" in capsys.readouterr().err) == is_named


def test_signs_that_the_references_have_raise_no_doubt(tmp_path, capsys):
    call(evaluate, *flags_for(tmp_path, ["um 9:45 regen", *MANY], ["um 10:30 regen", *MANY]))
    assert "signs that no reference has" not in capsys.readouterr().err


def test_a_title_between_two_parts_is_named(tmp_path, capsys):
    titles = ("Predictions for the second signer", "References for the second signer")
    call(evaluate, *flags_for(tmp_path, *([*MANY[:9], title, *MANY[9:]] for title in titles)))
    assert "no sentences, as 'References for" in capsys.readouterr().err


def test_a_comment_at_the_end_is_refused(tmp_path):
    sides = [[*MANY, f"# end of {side}"] for side in ("hyp", "ref")]
    assert "has a comment, '# end of ref'" in refusal(evaluate, *flags_for(tmp_path, *sides))


@pytest.mark.parametrize("header", ["name,gt,pred", "clip_id,Ground Truth,translation"])
def test_a_second_header_with_other_names_is_refused(tmp_path, header):
    rows = [f"clip{n},{text},{text} warm" for n, text in enumerate(MANY)]
    table = written(
        tmp_path / "a.csv", ["video,reference,hypothesis", *rows[:9], header, *rows[9:]]
    )
    flags = ["--hyp", table, "--hyp-column=hypothesis", "--ref", table, "--ref-column=reference"]
    assert "row 11 is a second header" in refusal(evaluate, *flags)


def test_two_parts_of_one_video_in_two_orders_are_refused(tmp_path, capsys):
    rows = [f"talk{n // 4},{n % 4},{text}" for n, text in enumerate(MANY)]
    ref = written(tmp_path / "ref.csv", ["video,segment,text", *rows])
    hyp = written(tmp_path / "hyp.csv", ["video,segment,text", *rows])
    flags = ["--json", "--hyp", hyp, "--hyp-column=text", "--ref", ref]
    assert scored(capsys, *flags)["bleu4"] == pytest.approx(100)
    written(hyp, ["video,segment,text", rows[1], rows[0], *rows[2:]])
    assert "in two orders ('talk0 1')" in refusal(evaluate, *flags)


def test_a_half_filled_column_of_translations_is_not_passed_over(tmp_path):
    rows = [f"a{n},{text} warm,{text if n < 9 else ''}" for n, text in enumerate(MANY)]
    flags = flags_for(tmp_path, MANY, MANY)
    flags[2] = written(tmp_path / "hyp.csv", ["video,text,pred", *rows])
    assert "has sentences in both text and pred" in refusal(evaluate, *flags)


def test_lines_that_are_glued_on_both_sides_are_named(tmp_path, capsys):
    sides = [[f"Ja {text}{end}." for text in MANY] for end in (" warm", "")]
    call(evaluate, *flags_for(tmp_path, *sides))
    assert "without a break" not in capsys.readouterr().err
    call(evaluate, *flags_for(tmp_path, *([x[0] + x[1], *x[2:]] for x in sides)))
    assert "without a break" in capsys.readouterr().err


def test_a_single_line_is_named(tmp_path, capsys):
    call(evaluate, *flags_for(tmp_path, [" ".join(MANY[:9])], [" ".join(MANY[:10])]))
    assert "has only one sentence" in capsys.readouterr().err


def test_the_clip_that_one_file_lacks_is_named(tmp_path):
    lines = [f"a{n}\t{text}" for n, text in enumerate(MANY)]
    assert "only one of them lists a39" in refusal(
        evaluate, *flags_for(tmp_path, lines[:-1], lines)
    )


def test_chinese_with_spaces_on_one_side_is_not_called_cut_off(tmp_path, capsys):
    texts = ["".join(random.Random(n).choices("今天明下雨风很大", k=4 + n % 9)) for n in range(30)]
    call(evaluate, *flags_for(tmp_path, [" ".join(text) for text in texts], texts))
    assert "cut off" not in capsys.readouterr().err


def test_one_translation_for_a_whole_batch_is_named(tmp_path, capsys):
    stuck = [MANY[n - n % 4] for n in range(len(MANY))]
    call(evaluate, *flags_for(tmp_path, stuck, MANY))
    assert "30 lines of" in capsys.readouterr().err
    call(evaluate, *flags_for(tmp_path, stuck, stuck))  # as when four signers sign each sentence
    assert "repeat the line before" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Note", "dev/1", "test/99"])
def test_a_name_that_is_unlike_the_others_is_named(tmp_path, capsys, name):
    names = [name, *(f"test/{n}" for n in range(1, len(MANY)))]
    lines = [f"{one}\t{text}" for one, text in zip(names, MANY, strict=True)]
    call(evaluate, *flags_for(tmp_path, lines, lines))
    said = capsys.readouterr().err
    assert ("if that row is no clip" in said) == (name == "Note")
    assert ("dev and test folders" in said) == (name == "dev/1")


def test_sentences_from_a_template_are_not_called_cut_off(tmp_path, capsys):
    texts = [
        f"tag {n} bringt regen am {day}" for n in range(10, 30) for day in ("montag", "freitag")
    ]
    call(evaluate, *flags_for(tmp_path, texts, texts))
    assert "cut off" not in capsys.readouterr().err


def test_a_title_in_the_first_line_may_be_long(tmp_path, capsys):
    title = "Ground truth for all the clips of the second signer in the spring"
    call(evaluate, *flags_for(tmp_path, ["regen", *MANY], [title, *MANY]))
    assert "no sentences, as 'Ground truth for all" in capsys.readouterr().err
