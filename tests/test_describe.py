import shutil
import threading

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import CPU, call, clips_of, describe_flags, refusal, store_of, texts_of
from PIL import Image

import describe
from benchmarks import synthetic
from demo import MLLM
from support import files
from support.descriptions import store as store_module
from support.descriptions.jobs import Description, Job, Recipe
from support.descriptions.store import Store
from support.descriptions.task import PROMPTS, Task
from support.errors import UserError
from support.signers import draw


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that reaches the MLLM."""
    sizes, real = [], describe.MLLM.describe

    def counted(mllm, inputs):
        sizes.append(len(inputs.input_ids))
        return real(mllm, inputs)

    monkeypatch.setattr(describe.MLLM, "describe", counted)
    return sizes


def answer_with(monkeypatch, reply):
    """Let the MLLM answer each job with reply(mllm, job)."""
    monkeypatch.setattr(describe.MLLM, "prepare", lambda mllm, jobs: jobs)
    monkeypatch.setattr(
        describe.MLLM,
        "describe",
        lambda mllm, jobs: [Description(reply(mllm, x), False) for x in jobs],
    )


def ask(mllm, jobs):
    return mllm.describe(mllm.prepare(jobs))


def test_batched_descriptions_equal_one_at_a_time_ones(inputs):
    mllm = describe.MLLM(Recipe(mllm=str(inputs / "mllm"), prompt="w1 w2", max_new_tokens=8), CPU)
    assert isinstance(mllm.model, hf.LlavaOnevisionForConditionalGeneration)
    shapes = [
        (32, 32),
        (64, 64),
        (30, 70),
        (60, 20),
    ]  # so that the prompts differ in length, and are padded
    jobs = [
        Job(i, [synthetic.picture(np.random.default_rng(i), *shape)])
        for i, shape in enumerate(shapes)
    ]
    together = ask(mllm, jobs)
    assert together == [ask(mllm, [job])[0] for job in jobs]
    assert len({text for text, _ in together}) == 4 and all(
        0 < len(text.split()) <= 8 for text, _ in together
    )


def one_at_a_time(name, text, jobs, tokens):
    """Plain greedy `generate` on an untouched model."""
    processor, model = (
        hf.AutoProcessor.from_pretrained(name),
        hf.AutoModelForImageTextToText.from_pretrained(name, dtype="float32"),
    )
    processor.image_processor.do_image_splitting = False
    for job in jobs:
        inputs = processor(
            text=[text], images=[[Image.fromarray(job.frames[0])]], return_tensors="pt"
        )
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[
            0, inputs.input_ids.shape[1] :
        ]
        ended = torch.isin(reply, torch.tensor(model.generation_config.eos_token_id)).any()
        yield processor.decode(reply, skip_special_tokens=True).strip(), not ended


def described(name, prompt, pictures, tokens):
    """The replies, which must be generate's, and the shape of the logits in each step."""
    mllm, shapes = (
        describe.MLLM(Recipe(mllm=str(name), prompt=prompt, max_new_tokens=tokens), CPU),
        [],
    )
    mllm.model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:2]))
    jobs = [Job(i, [picture]) for i, picture in enumerate(pictures)]
    replies = ask(mllm, jobs)
    assert replies == list(one_at_a_time(name, mllm.chat, jobs, tokens))
    assert {positions for _, positions in shapes} == {1}  # the prompt's logits are never computed
    return replies, [rows for rows, _ in shapes]


def test_a_reply_that_has_ended_leaves_the_batch(inputs, tmp_path):
    folder = shutil.copytree(inputs / "mllm", tmp_path / "mllm")
    hf.GenerationConfig(eos_token_id=list(range(1, 300, 12)), pad_token_id=0).save_pretrained(
        folder
    )
    rng = np.random.default_rng(0)
    replies, rows = described(
        folder, "w1 w2", [synthetic.picture(rng, *rng.integers(20, 70, 2)) for _ in range(12)], 14
    )
    assert {cut for *_, cut in replies} == {True, False} and len(set(rows)) > 2
    assert sum(rows) < sum(len(text.split()) + 4 for text, _ in replies)


def test_smolvlm_says_in_a_batch_what_it_says_alone():
    pictures = [np.array(draw("monday")), np.zeros((64, 48, 3), np.uint8)]
    replies, rows = described(MLLM, "What is this? Answer briefly.", pictures, 16)
    assert all(text for text, _ in replies) and (rows[0], rows[-1]) == (2, 1), (replies, rows)


def test_the_next_batch_is_prepared_while_the_mllm_works(inputs, tmp_path, monkeypatch):
    prepared, ahead, prepare, answer = (
        threading.Semaphore(0),
        [],
        describe.MLLM.prepare,
        describe.MLLM.describe,
    )
    monkeypatch.setattr(
        describe.MLLM, "prepare", lambda *args: prepared.release() or prepare(*args)
    )

    def working(mllm, jobs):
        if not ahead:  # the first batch waits for its own preparation, and for the second's
            ahead.append(prepared.acquire(timeout=20) and prepared.acquire(timeout=20))
        return answer(mllm, jobs)

    monkeypatch.setattr(describe.MLLM, "describe", working)
    call(describe, *describe_flags(inputs, tmp_path), "--batch-size", 60)
    assert ahead == [True] and not prepared.acquire(blocking=False)  # and neither is prepared twice


def test_a_large_frame_shrinks_to_the_towers_size_unless_the_store_has_another(
    inputs, tmp_path, monkeypatch
):
    def shapes(out, *flags):
        flags = ["--data", tmp_path, "--fit", "none", *flags]
        call(describe, *describe_flags(inputs, tmp_path / out), *flags)
        return [texts_of(tmp_path / out, clip)[0] for clip in clips_of(tmp_path)]

    answer_with(monkeypatch, lambda _, job: str(job.frames[0].shape))
    for n, shape in enumerate([(72, 128), (20, 30), (90, 45)]):
        synthetic.write_clip(tmp_path / str(n), 1, *shape, "png", n)
    synthetic.write_table(tmp_path / "train.csv", [("0", "a"), ("1", "b")])
    assert (
        shapes("new") == ["(18, 32, 3)", "(20, 30, 3)"]
        and shapes("old", "--frame-size", 0)[0] == "(72, 128, 3)"
    )
    synthetic.write_table(tmp_path / "train.csv", [("2", "c")])
    assert shapes("new") + shapes("old") == ["(32, 16, 3)", "(90, 45, 3)"]
    (tmp_path / "phoenix").mkdir()
    (tmp_path / "phoenix/PHOENIX-2014-T.dev.corpus.csv").write_text("name|translation\n")
    args = describe.Options(data=str(tmp_path / "phoenix"), out=str(tmp_path / "other"))
    assert Task(args, typed=set()).recipe.frame_size == 0


@torch.no_grad()
def test_the_store_keeps_the_text_and_its_cls_feature(inputs):
    store = store_of(inputs / "descriptions", clip := clips_of(inputs / "data")[1])
    tokenizer, bert = (
        hf.AutoTokenizer.from_pretrained(inputs / "bert"),
        hf.AutoModel.from_pretrained(inputs / "bert"),
    )
    expected = [
        bert(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 0]
        for text in store.texts(clip)
    ]
    assert len(expected) == clip.frames and len(set(store.texts(clip))) > 1
    torch.testing.assert_close(torch.from_numpy(store.features(clip)), torch.stack(expected))


def test_batches_fill_across_clips_and_equal_frames_are_described_once(inputs, tmp_path, batches):
    synthetic.write_dataset(tmp_path / "data", {"train": [3, 3, 4], "dev": [4, 2]}, (32, 32))
    flags = [*describe_flags(inputs, tmp_path), "--data", tmp_path / "data", "--batch-size", 4]
    for _ in range(2):
        call(describe, *flags)
        assert batches == [4, 4, 1]
    Store(tmp_path).check(clips_of(tmp_path / "data", "dev"))


def test_every_nth_frame_gives_the_others_their_nearest(inputs, tmp_path):
    call(describe, *describe_flags(inputs, tmp_path), "--every", 4)
    clip = clips_of(inputs / "data")[6]
    each = texts_of(inputs, clip)
    assert texts_of(tmp_path, clip) == [each[0]] * 3 + [each[4]] * 4 + [each[8]] * 5


def test_an_interruption_loses_only_the_batch_in_flight(inputs, tmp_path, batches, monkeypatch):
    flags, counted = [*describe_flags(inputs, tmp_path), "--batch-size", 50], describe.MLLM.describe
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(describe.MLLM, "describe", lambda *args: 1 / 0 if batches else counted(*args))
        call(describe, *flags)
    with pytest.raises(UserError, match="no descriptions for"):
        Store(tmp_path).check(clips_of(inputs / "data"))
    call(describe, *flags)
    assert batches == [50, 50, 5]
    assert all(
        texts_of(tmp_path, clip) == texts_of(inputs, clip) for clip in clips_of(inputs / "data")
    )


@pytest.mark.parametrize(
    "change", ["--prompt 2", "--mllm other", "--every 2", "--pooling mean", "--frame-size 20"]
)
def test_a_store_never_mixes_settings(inputs, out, change):
    assert "other settings" in refusal(describe, *describe_flags(inputs, out), *change.split())


def test_a_mistyped_model_does_not_block_the_folder(inputs, tmp_path):
    assert "cannot load" in refusal(
        describe, *describe_flags(inputs, tmp_path), "--mllm", inputs / "data"
    )
    assert "cannot load" in refusal(
        describe, *describe_flags(inputs, tmp_path), "--encoder", inputs / "data"
    )
    call(describe, *describe_flags(inputs, tmp_path))
    Store(tmp_path).check(clips_of(inputs / "data"))


def test_a_busy_damaged_or_newer_store_is_refused(inputs, out, monkeypatch):
    with files.lock(out / "descriptions"):
        assert "another job" in refusal(describe, *describe_flags(inputs, out))
    monkeypatch.setattr(store_module, "FORMAT", 0)
    assert "update mmslt" in refusal(describe, *describe_flags(inputs, out))
    (out / "descriptions/descriptions.sqlite").write_text("not a database" * 99)
    assert "cannot use" in refusal(describe, *describe_flags(inputs, out))


def test_each_prompt_reaches_the_mllm(inputs, tmp_path, monkeypatch):
    answer_with(monkeypatch, lambda mllm, _: mllm.chat)
    for key, text in [*PROMPTS.items(), ("Which hand is up?", "Which hand is up?")]:
        call(describe, *describe_flags(inputs, tmp_path), "--prompt", key, "--every", 99)
        assert (
            texts_of(tmp_path, clips_of(inputs / "data")[0])[0] == f"user <image> {text} assistant"
        )
        shutil.rmtree(tmp_path / "descriptions")
    assert "1 to 6" in refusal(describe, *describe_flags(inputs, tmp_path), "--prompt", 7)


def test_one_description_a_clip_from_a_video(inputs, tmp_path, batches):
    call(describe, *describe_flags(inputs, tmp_path), "--video-frames", 4)
    texts = [texts_of(tmp_path, clip) for clip in clips_of(inputs / "data")]
    assert (
        batches == [14]
        and all(len(set(each)) == 1 for each in texts)
        and len({each[0] for each in texts}) > 1
    )


@torch.no_grad()
@pytest.mark.parametrize("encoder", ["bert", "lm", "qwen2"])
def test_stored_texts_are_embedded_anew_without_the_mllm(inputs, tmp_path, batches, encoder):
    folder = inputs / encoder
    if encoder == "qwen2":
        synthetic.llava("tiny")[1].model.language_model.save_pretrained(
            folder := tmp_path / "qwen2"
        )
        hf.Qwen2Tokenizer({c: i for i, c in enumerate("w0123456789Ġ.")}, []).save_pretrained(folder)
    call(
        describe,
        "--data",
        inputs / "data",
        "--out",
        tmp_path,
        "--texts-from",
        inputs,
        "--encoder",
        folder,
        "--pooling",
        "mean",
    )
    clip, model = clips_of(inputs / "data")[0], hf.AutoModel.from_pretrained(folder)
    assert not batches and texts_of(tmp_path, clip) == texts_of(inputs, clip)
    tokens = hf.AutoTokenizer.from_pretrained(folder)(
        texts_of(inputs, clip)[0], return_tensors="pt"
    )
    expected = (model.encoder if encoder == "lm" else model)(**tokens).last_hidden_state[0].mean(0)
    torch.testing.assert_close(
        torch.from_numpy(store_of(tmp_path, clip).features(clip)[0]), expected
    )


def test_a_batch_that_does_not_fit_is_halved(inputs, tmp_path, monkeypatch):
    tried, generate = [], describe.MLLM.describe

    def small_gpu(mllm, prepared):
        tried.append(len(prepared.input_ids))
        if tried[-1] > 20:
            raise torch.OutOfMemoryError
        return generate(mllm, prepared)

    monkeypatch.setattr(describe.MLLM, "describe", small_gpu)
    call(describe, *describe_flags(inputs, tmp_path), "--batch-size", 40)
    assert tried == [40, 20, 20, 20, 20, 20, 5]
    assert all(
        texts_of(tmp_path, clip) == texts_of(inputs, clip) for clip in clips_of(inputs / "data")
    )


def test_csl_daily_frames_are_resized_to_256(inputs, tmp_path, monkeypatch):
    answer_with(monkeypatch, lambda _, job: str(job.frames[0].shape))
    synthetic.write_clip(tmp_path / "csl/S1", 1, 512, 512, "jpg", 0)
    (tmp_path / "csl/split_1.txt").write_text("name|split\nS1|train\nS1|dev\nS1|test\n")
    (tmp_path / "csl/video_map.txt").write_text("name|length|char\nS1|1|好\n", "utf-8")
    call(describe, *describe_flags(inputs, tmp_path), "--data", tmp_path / "csl")
    assert texts_of(tmp_path, clips_of(tmp_path / "csl")[0]) == ["(256, 256, 3)"]
