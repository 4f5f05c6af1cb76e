"""Beam search, the language models of Table C.2, and translate.py."""

import io
import json
import shutil

import pytest
import sentencepiece
import torch
import transformers as hf
from helpers import (
    LENGTHS,
    WORDS,
    call,
    finetune_flags,
    logits_of,
    open_clips,
    pretrain_flags,
    refusal,
)

import data
import finetune
import pretrain
import translate
from benchmarks import baseline, synthetic
from support.errors import UserError
from support.language import Tokenizer
from support.speed.inference import for_inference
from support.speed.search import beam_search
from support.speed.vocabulary import restrict_vocabulary
from translate import Translator


def write_family(folder, family):
    """The real tokenizer and model classes, small, with random weights."""
    pieces = [("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)] + [
        (f"▁{word}", -1.0) for word in WORDS
    ]
    letters = {
        token: i
        for i, token in enumerate(
            [piece for piece, _ in pieces[:4]] + list("▁abcdefghijklmnopqrstuvwxyz")
        )
    }
    folder.mkdir()
    if family == "mBART-50":
        tokenizer = hf.MBart50Tokenizer(vocab=pieces[1:])
    elif family == "mBART-25":
        tokenizer = hf.MBartTokenizer(vocab=pieces)
    elif family == "NLLB":
        tokenizer = hf.NllbTokenizer(vocab=letters)
    else:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS),
            model_writer=(model := io.BytesIO()),
            model_type="char",
            minloglevel=2,
        )
        (folder / "spm").write_bytes(model.getvalue())
        (folder / "letters").write_text(json.dumps(letters))
        tokenizer = hf.M2M100Tokenizer(str(folder / "letters"), str(folder / "spm"))
    tokenizer.save_pretrained(folder)
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    config = (hf.MBartConfig if "mBART" in family else hf.M2M100Config)(
        vocab_size=260, d_model=16, init_std=0.4, **sizes
    )
    torch.manual_seed(0)
    hf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)


@torch.no_grad()
def assert_search_equals_generate(model, tokenizer, M, mask, beams, tokens):
    ours = beam_search(for_inference(model), tokenizer, M, mask, beams, tokens)
    assert ours == baseline.generate(model, tokenizer, M, mask, tokens, beams)
    return ours


@pytest.mark.parametrize("beams, tokens", [(8, 20), (3, 20), (1, 20), (8, 5), (8, 2)])
def test_beam_search_equals_generate(network, tmp_path, beams, tokens):
    write_family(tmp_path / "lm", "mBART-50")
    model, tokenizer = network(lm=str(tmp_path / "lm"))
    model.lm.final_logits_bias[0, tokenizer.eos] = (
        3.5  # sentences end at many lengths, so the length penalty matters
    )
    M, mask = torch.randn(24, 6, 16), torch.arange(6) < torch.randint(1, 7, (24, 1))
    found = assert_search_equals_generate(model, tokenizer, M, mask, beams, tokens)
    assert tokens < 20 or len(set(map(len, found))) > 2  # some clips leave the batch before others


@pytest.mark.parametrize(
    "family, expected",
    [
        ("mBART-50", "</s> de_DE words </s>"),
        ("mBART-25", "de_DE words </s> de_DE"),
        ("M2M-100", "</s> __de__ words </s>"),
        ("NLLB", "</s> deu_Latn words </s>"),
    ],
)
def test_each_family_on_its_real_classes(inputs, out, network, family, expected):
    write_family(lm := out / "lm", family)
    model, tokenizer = network(lm=str(lm), lang="de")
    SL, labels = tokenizer.teacher_forcing(["rain today"])
    tokens = tokenizer.inner.convert_ids_to_tokens([SL[0, 0].item(), *labels[0].tolist()])
    before, after = (part.split() for part in expected.split("words"))
    assert tokens[: len(before)] == before and tokens[-len(after) :] == after
    assert tokenizer.decode(labels[0].tolist()) == "rain today"
    M, mask = torch.randn(3, 4, 16), torch.arange(4) < torch.tensor([[4], [1], [2]])
    assert_search_equals_generate(model, tokenizer, M, mask, 4, 8)
    own = model.lm(
        encoder_outputs=(M[:1],), labels=labels
    ).logits  # the class shifts the labels in its own way
    torch.testing.assert_close(own, model.lm(encoder_outputs=(M[:1],), decoder_input_ids=SL).logits)
    with pytest.raises(UserError, match="no language 'xx'"):
        Tokenizer(str(lm), "xx")

    call(pretrain, *pretrain_flags(inputs, out), "--lm", lm, "--no-mapper", "--no-video")
    call(finetune, *finetune_flags(out))
    assert (out / "finetune/best.safetensors").exists()


def test_plain_bart_with_its_real_weights(network):
    model, tokenizer = network(lm="facebook/bart-base")
    text = tokenizer.inner(
        ["It will rain in the north today.", "Hello there."], padding=True, return_tensors="pt"
    )
    M = hf.AutoModel.from_pretrained("facebook/bart-base").encoder(**text).last_hidden_state
    found = assert_search_equals_generate(model, tokenizer, M, text.attention_mask.bool(), 4, 12)
    assert tokenizer.decode(found[0]) == "It will rain in the north today."  # it copies its input
    SL, _ = tokenizer.teacher_forcing(["Hello"])
    logits_of(
        model.train(), SL, torch.randint(256, (6, 3, 32, 32), dtype=torch.uint8), [6]
    ).sum().backward()
    assert SL[0, :2].tolist() == [2, 0] and model.psi_vis.backbone.conv1.weight.grad.any()
    with pytest.raises(UserError, match="English alone"):
        Tokenizer("facebook/bart-base", "de")


@torch.no_grad()
def test_the_small_vocabulary_equals_masking_the_rest(network):
    model, tokenizer = network()
    M, mask, texts = (
        torch.randn(4, 3, 128),
        torch.ones(4, 3, dtype=torch.bool),
        ["rain in the north", "snow"],
    )
    vocab = torch.tensor(sorted({i for text in texts for i in tokenizer.encode(text)}))
    small, small_tokenizer = network()
    restrict_vocabulary(small, small_tokenizer, vocab)
    found = beam_search(for_inference(small), small_tokenizer, M, mask, 2, 9)
    labels, plain = (each.teacher_forcing(texts)[1] for each in (small_tokenizer, tokenizer))
    assert torch.equal(vocab[labels[labels >= 0]], plain[plain >= 0])
    model.lm.final_logits_bias.fill_(-1e9)[0, vocab] = 0
    assert found == baseline.generate(model, tokenizer, M, mask, 9, 2)


def test_padding_changes_no_translation(inputs, network):
    model, tokenizer = network()
    clips = open_clips([inputs / f"data/train{n}" for n in range(len(LENGTHS["train"]))])
    together, alone = (
        Translator(model, tokenizer, 10, batch_size=n).translate_each(clips) for n in (32, 1)
    )
    assert (
        [t.ids for t in together]
        == [t.ids for t in alone]
        == baseline.translate(model, tokenizer, clips, 10, False)
    )


def test_clips_come_back_in_the_order_given(inputs, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    synthetic.write_clip(tmp_path / "-a b.mp4", 9, 32, 32, "mp4", 0)
    shutil.copytree(inputs / "data/dev0", "手语")
    call(translate, "-a b.mp4", "手语", "--out", trained, "-a b.mp4")
    translator = Translator.load(trained / "finetune/best.safetensors")
    assert capsys.readouterr().out == "".join(
        f"{name}\t{translator.translate(name)}\n" for name in ["-a b.mp4", "手语", "-a b.mp4"]
    )
    assert "--beam is neither a flag nor a file" in refusal(translate, "手语", "--beam", 2)
    assert "absent.mp4 is missing" in refusal(translate, "absent.mp4", "--out", trained)


def test_the_longest_clip_is_read_whole_and_a_longer_one_refused_undecoded(
    inputs, network, monkeypatch, tmp_path
):
    model, tokenizer = network()
    model.lm.config.max_position_embeddings = 4  # T' = 4 is 12 frames
    translator = Translator(model, tokenizer)
    translator.translate(inputs / "data/train6")
    monkeypatch.delattr(data, "read_frames")
    with pytest.raises(UserError, match="has 13 frames, and the limit is 12"):
        translator.translate(inputs / "data/test1")
