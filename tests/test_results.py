"""What a score must say of itself, and inputs that would spoil it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from helpers import (
    SHARED,
    call,
    clips_of,
    describe_flags,
    finetune_flags,
    needs_shared,
    pretrain_flags,
    refusal,
    saved,
    texts_of,
)
from hypothesis import given
from hypothesis import strategies as st
from test_week import SMALL, contents

import describe
import evaluate
import finetune
import pretrain
from benchmarks import synthetic
from support import standin
from support.files import read_log
from support.language import Tokenizer
from support.options import DataOptions
from support.reading import check
from support.reading.clips import Clip
from support.reading.corpus import Corpus
from support.runs import checkpoint
from support.runs.header import Header
from support.runs.seen import Seen
from support.scoring.round_trip import check_round_trip

RANGES = st.tuples(st.integers(1, 2), st.integers(0, 40), st.integers(1, 12))


def part(recording, first, count):
    times = np.arange(first, first + count) / 25
    return Clip("", Path("a.mp4"), times=times, recording=recording, span=(0, 1))


@given(st.lists(RANGES), st.lists(RANGES), RANGES)
def test_a_clip_is_seen_if_any_of_its_frames_is(earlier, later, tested):
    def frames(recording, first, count):
        return {(recording, t) for t in range(first, first + count)}

    seen = Seen.by(None).plus("train", [part(*x) for x in earlier])
    stored = json.loads(json.dumps({"footage": seen.footage, "seen": seen.stamps}))
    seen = Seen.by(Header("pretrain", {}, **stored)).plus("train", [part(*x) for x in later])
    expected = any(frames(*x) & frames(*tested) for x in earlier + later)
    assert seen.count("train", [part(*tested)]) == expected and seen.can_tell([part(*tested)])


def test_the_stamps_of_format_2_cannot_tell_of_ranges():
    seen = Seen.by(Header("finetune", {}, seen={"train": [7], "dev": []}))
    whole = Clip("", Path("a.mp4"), times=np.zeros(1), stamp=7)
    assert seen.count("train", [whole]) == 1 and seen.can_tell([whole])
    assert not seen.can_tell([part(1, 0, 5)])


@pytest.mark.parametrize("kind", ["mp4", "png"])
def test_a_test_range_that_overlaps_a_training_range(inputs, tmp_path, capsys, kind):
    name = "talk.mp4" if kind == "mp4" else "talk"
    synthetic.write_clip(tmp_path / name, 50, 16, 16, kind, seed=0)
    ranges = [(n / 5, (n + 1) / 5, "train") for n in range(4)]
    ranges += [(0.8, 1, "dev"), (1, 1.2, "test"), (0.76, 0.8, "test"), (0.1, 0.9, "test")]
    rows = "".join(f"{name},{start},{end},rain,{split}\n" for start, end, split in ranges)
    (tmp_path / "all.csv").write_text(f"video,start,end,text,split\n{rows}")
    out = tmp_path / "run"
    data = ["--data", tmp_path / "all.csv", "--fps", 25, "--out", out]

    assert "2 problems: all.csv row 8: frames of" in refusal(check, *data)
    assert "2 problems" in refusal(check, *data, "--quick")
    alone = ["--from-scratch", "--no-descriptions", "--max-new-tokens", 4]
    call(finetune, *pretrain_flags(inputs, out), *data, *alone)
    capsys.readouterr()
    call(evaluate, "--out", out, "--max-new-tokens", 4, "--json")
    assert json.loads(capsys.readouterr().out)["seen"] == {"train": 2, "dev": 1}


def test_what_the_tokenizer_loses_is_refused_or_carried_into_the_result(inputs, out, capsys):
    data = shutil.copytree(inputs / "data", out / "data")
    sentence = "the wind from the north brings rain and snow to the south of the country today"
    flags = [*pretrain_flags(inputs, out), *SMALL, "--data", data, "--lm", "google-t5/t5-small"]

    def write(texts):
        synthetic.write_table(data / "train.csv", [(f"train{n}", x) for n, x in enumerate(texts)])

    write([f"{sentence} mañana"] * 8)
    message = refusal(pretrain, *flags)
    assert "which caps BLEU-4 at 9" in message and "take another --lm" in message

    write([sentence] * 7 + ["mañana"])
    call(pretrain, *flags)
    assert "('mañana' becomes 'maana'), which caps BLEU-4 at 99.78" in capsys.readouterr().err
    call(finetune, *finetune_flags(out), "--small-vocab", "--max-new-tokens", 2)
    call(evaluate, "--out", out, "--max-new-tokens", 2, "--beams", 1)
    assert "caps BLEU-4 at 99.78" in capsys.readouterr().out
    stored = json.loads((out / "eval/test.json").read_text())
    assert stored["round_trip"] == pytest.approx(100 * (112 / 113) ** 0.25)


def test_short_sentences_that_come_back_whole_lose_nothing(capsys):
    tokenizer = Tokenizer("google-t5/t5-small", "en")
    assert check_round_trip(["rain", "so , snow ！"], tokenizer, may_refuse=True) == 100
    assert not capsys.readouterr().err


def test_the_stand_in_writes_chinese_by_character():
    sentences = ["今天下雨。", "明天下雪。"]
    tokenizer = standin.word_tokenizer(sentences)
    assert tokenizer.tokenize(sentences[0]) == ["▁", *sentences[0]]
    assert (
        tokenizer.decode(tokenizer("明天下雨。").input_ids, skip_special_tokens=True)
        == "明天下雨。"
    )


def test_texts_from_fills_a_store_that_a_trial_has_begun(inputs, tmp_path, capsys):
    flags = describe_flags(inputs, tmp_path)
    call(describe, *flags, "--limit", 1, "--splits", "test")
    for source in (inputs, tmp_path):
        call(describe, *flags, "--texts-from", source)
        assert "covers 14 clips, with 0 new descriptions" in capsys.readouterr().err
    for clip in clips_of(inputs / "data") + clips_of(inputs / "data", "test"):
        assert texts_of(tmp_path, clip) == texts_of(inputs, clip)


def test_an_encoder_without_cls_needs_the_mean(inputs, tmp_path):
    flags = [*describe_flags(inputs, tmp_path), "--texts-from", inputs]
    assert "add --pooling mean" in refusal(describe, *flags, "--encoder", "google-t5/t5-small")


@pytest.mark.parametrize("damage", [b"", b'{"bleu4": 3', b"[]", b'{"checkpoint": 1}', b"\xff"])
def test_a_damaged_result_is_kept_aside(trained, out, damage):
    flags = ["--out", out, "--checkpoint", trained / "finetune/best.safetensors"]
    (out / "eval").mkdir()
    (out / "eval/dev.json").write_bytes(damage)
    call(evaluate, *flags, "--max-new-tokens", 2, "--split", "Val")
    [kept] = out.glob("eval/dev.damaged-*")
    assert kept.read_bytes() == damage
    assert json.loads((out / "eval/dev.json").read_text())["split"] == "dev"


def test_adding_a_comparison_keeps_no_duplicates(trained, out):
    flags = ["--out", out, "--checkpoint", trained / "finetune/best.safetensors"]
    call(evaluate, *flags, "--max-new-tokens", 2)
    call(evaluate, *flags, "--max-new-tokens", 2, "--compare", out / "eval/test.ref.txt")
    assert len(contents(out / "eval")) == 4
    assert "comparison" in json.loads((out / "eval/test.json").read_text())


def test_a_language_model_or_language_that_cannot_be_used(inputs, trained, out):
    hf.LlamaConfig().save_pretrained(out / "llama")
    flags = pretrain_flags(inputs, out)
    assert "takes an encoder-decoder" in refusal(pretrain, *flags, "--lm", out / "llama")
    assert "takes an encoder-decoder" in refusal(evaluate, "--out", trained, "--lm", out / "llama")
    message = refusal(pretrain, *flags, "--lang", "el")
    assert "google/mt5-base" in message and "de_DE" in message


@needs_shared
def test_phoenix14t_survives_the_vocabulary_of_mbart_50():
    """XLM-R has the same SentencePiece model."""
    tokenizer = Tokenizer("FacebookAI/xlm-roberta-base", "en")
    corpus = Corpus(DataOptions(data=str(SHARED / "data/phoenix14t")))
    sentences = [entry.text for entry in corpus.entries("train")]
    assert check_round_trip(sentences, tokenizer, may_refuse=True) == 100


def test_chinese_and_persian_survive_it_too():
    tokenizer = Tokenizer("FacebookAI/xlm-roberta-base", "en")
    chinese = ["你好，今天２０℃！", "他说：“明天下雨吗？”……"]
    for sentences in (chinese, ["ما هر روز چای می\u200cنوشیم"]):
        assert check_round_trip(sentences, tokenizer, may_refuse=True) == 100


def test_contrast_changes_eq5_and_is_part_of_a_runs_identity(inputs, out):
    flags = [*pretrain_flags(inputs, out), *SMALL, "--descriptions-from", out]
    call(pretrain, *flags)
    call(pretrain, *flags, "--contrast", 2, "--out", out / "pairs")
    whole, pairs = (read_log(run / "pretrain", "steps.jsonl")[0] for run in (out, out / "pairs"))
    assert pairs["loss_align"] < whole["loss_align"]  # there are fewer sentences to pick from
    assert "divide --batch-size" in refusal(pretrain, *flags, "--contrast", 3)

    # As a release without the flag would have saved it.
    for name in ("best", "last"):
        found = saved(out, "pretrain", name)
        del found.header.identity["contrast"]
        checkpoint.write(found.path, found.tensors, found.header)
    call(pretrain, *flags)
    assert "contrast was None, now 2" in refusal(pretrain, *flags, "--contrast", 2)
