"""Small data and models for the tests, all made here."""

import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
import pytest
import torch
import transformers as hf
from jobs import ROOT
from benchmarks import synthetic
from support import standin
from support.checkpoint import Checkpoint
from support.datasets import DataOptions, Dataset
from support.descriptions import Store
from support.video import Clip

SHARED = Path(os.environ.get("MMSLT_TEST_DATA", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason=f"the real test data is not in {SHARED}")
CPU = torch.device("cpu")
LENGTHS = {"train": [3, 9, 5, 1, 7, 4, 12, 6], "dev": [2, 10, 8], "test": [11, 13, 14]}
WORDS = ["rain", "snow", "wind", "north", "south", "today", "in", "the"]


def write_inputs(folder):
    """A data set, a stand-in mBART, and a LLaVA-OneVision and a BERT with random weights."""
    (folder / "data").mkdir(parents=True)
    for split, lengths in LENGTHS.items():
        for n, T in enumerate(lengths):
            synthetic.write_clip(folder / "data" / f"{split}{n}", T, 40, 36, "png", seed=T)
        rows = [(f"{split}{n}", " ".join((WORDS * 2)[T % 8 : T % 8 + 2 + T % 5])) for n, T in enumerate(lengths)]
        synthetic.write_table(folder / "data" / f"{split}.csv", rows)
    call(standin, "--data", folder / "data", "--lang", "en", "--out", folder, "--steps", 200)
    processor, model = synthetic.llava("tiny")
    with torch.no_grad():  # large enough that the reply depends on the picture
        for weight in model.parameters():
            weight.mul_(8 if weight.dim() > 1 else 1)
    processor.save_pretrained(folder / "mllm")
    model.save_pretrained(folder / "mllm")
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(300))]
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(vocab)}).save_pretrained(folder / "bert")
    config = hf.BertConfig(
        vocab_size=305, hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    config.initializer_range = 0.3  # or [CLS] would hardly depend on the text
    hf.BertModel(config).save_pretrained(folder / "bert")


def describe_flags(inputs, out):
    return [
        "--data",
        inputs / "data",
        "--out",
        out,
        "--mllm",
        inputs / "mllm",
        "--encoder",
        inputs / "bert",
        "--max-new-tokens",
        6,
    ]


def pretrain_flags(inputs, out):
    flags = ["--data", inputs / "data", "--lang", "en", "--lm", inputs / "lm", "--out", out, "--no-imagenet"]
    return [*flags, "--image-size", 32, "--batch-size", 4, "--epochs", 1, "--lr", 1e-3]


def finetune_flags(out):
    return ["--out", out, "--batch-size", 4, "--epochs", 1, "--lr", 1e-3, "--max-new-tokens", 8]


def call(script, *flags):
    script.main([str(flag) for flag in flags])


def refusal(script, *flags):
    """The one sentence with which a command exits."""
    with pytest.raises(SystemExit) as stop:
        call(script, *flags)
    message = stop.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


def saved(out, stage, name="best"):
    return Checkpoint.read(Path(out, stage, f"{name}.safetensors"), stage)


def differing(a, b):
    """The names of the tensors that are not bit for bit the same."""
    assert a.keys() == b.keys()
    return {name for name in a if not torch.equal(a[name], b[name])}


def fork(folder, *edits):
    """A copy of the source with these edits, each a file, the text to find there, and what replaces it."""
    shutil.copytree(ROOT / "support", folder / "support")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    for name, old, new in edits:
        assert (text := (folder / name).read_text("utf-8")).count(old) == 1, f"{name}: {old}"
        (folder / name).write_text(text.replace(old, new), "utf-8")
    return folder


def edited(script, *edits):
    """A script as a module in this process, with these edits, each the text to find and what replaces it."""
    text = Path(script.__file__).read_text("utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    exec(text, vars(module := ModuleType(script.__name__)))
    return module


def open_clips(paths, **fields):
    clips = [Clip(str(path), Path(path), **fields) for path in paths]
    for clip in clips:
        clip.open()
    return clips


def clips_of(data, split="train", **options):
    with tempfile.TemporaryDirectory() as out:
        return Dataset(DataOptions(data=str(data), out=out, **options)).clips(split)


def store_of(folder, clip):
    (store := Store(folder)).check([clip])
    return store


def texts_of(folder, clip):
    return store_of(folder, clip).texts(clip)
