"""Small data and models for the tests, all made here."""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from types import ModuleType

import pytest
import torch
import transformers as hf
from jobs import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import BatchSampler

from benchmarks import synthetic
from data import ClipDataset, load_batches
from support import standin
from support.descriptions.store import Store
from support.options import DataOptions
from support.reading.clips import Entry, open_clip
from support.reading.corpus import Corpus
from support.reading.video import Span
from support.runs.checkpoint import Checkpoint

SHARED = Path(os.environ.get("MMSLT_TEST_DATA", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(), reason=f"the real test data is not in {SHARED}"
)
CPU = torch.device("cpu")
LENGTHS = {"train": [3, 9, 5, 1, 7, 4, 12, 6], "dev": [2, 10, 8], "test": [11, 13, 14]}
WORDS = ["rain", "snow", "wind", "north", "south", "today", "in", "the"]


def write_inputs(folder):
    """A data set, a stand-in mBART, and a LLaVA-OneVision and a BERT with random weights."""
    (folder / "data").mkdir(parents=True)
    for split, lengths in LENGTHS.items():
        for n, T in enumerate(lengths):
            synthetic.write_clip(folder / "data" / f"{split}{n}", T, 40, 36, "png", seed=T)
        rows = [
            (f"{split}{n}", " ".join((WORDS * 2)[T % 8 : T % 8 + 2 + T % 5]))
            for n, T in enumerate(lengths)
        ]
        synthetic.write_table(folder / "data" / f"{split}.csv", rows)
    call(standin, "--data", folder / "data", "--lang", "en", "--out", folder, "--steps", 200)
    processor, model = synthetic.llava("tiny")
    with torch.no_grad():  # large enough that the reply depends on the picture
        for weight in model.parameters():
            weight.mul_(8 if weight.dim() > 1 else 1)
    processor.save_pretrained(folder / "mllm")
    model.save_pretrained(folder / "mllm")
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(300))]
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(vocab)}).save_pretrained(
        folder / "bert"
    )
    config = hf.BertConfig(
        vocab_size=305,
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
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


def resnet_flags(inputs, out):
    """Stage 1 with the paper's ψ_vis."""
    data = ["--data", inputs / "data", "--lang", "en", "--out", out]
    network = ["--lm", inputs / "lm", "--no-imagenet", "--image-size", 32]
    return [*data, *network, "--batch-size", 4, "--epochs", 1, "--lr", 1e-3]


def pretrain_flags(inputs, out):
    """For tests in which ψ_vis does not matter. ResNet18 would take half of their time."""
    return [*resnet_flags(inputs, out), "--backbone", "shufflenet_v2_x0_5"]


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
    """A copy of the source with these edits: each a file, a text in it, and what replaces it."""
    shutil.copytree(ROOT / "support", folder / "support")
    shutil.copytree(ROOT / "tools", folder / "tools")
    shutil.copytree(ROOT / "course", folder / "course")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    for name, old, new in edits:
        assert (text := (folder / name).read_text("utf-8")).count(old) == 1, f"{name}: {old}"
        (folder / name).write_text(text.replace(old, new), "utf-8")
    return folder


def edited(script, *edits):
    """A script as a module in this process, with these edits: each a text and what replaces it."""
    text = Path(script.__file__).read_text("utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    exec(text, vars(module := ModuleType(script.__name__)))
    return module


def open_clips(paths, span=None, **fields):
    span = Span(*span) if span else None
    return [open_clip(Entry(str(path), Path(path), span=span, **fields)) for path in paths]


def batches(clips, size, config, workers=None, **options):
    """The clips in their order, through the real loader."""
    groups = list(BatchSampler(range(len(clips)), size, drop_last=False))
    return load_batches(ClipDataset(clips, config, **options), groups, workers)


def logits_of(model, SL, *inputs, **options):
    out = model(*inputs, **options)
    return model.decode(out.M, out.mask, SL)


class Calls(TorchDispatchMode):
    """Counts the calls of each operator."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), options=None):
        self.counts[operator.__name__] += 1
        return operator(*args, **options or {})


def clips_of(data, split="train", **options):
    with tempfile.TemporaryDirectory() as out:
        return Corpus(DataOptions(data=str(data), out=out, **options)).clips([split])


def store_of(folder, clip):
    (store := Store(folder)).check([clip])
    return store


def texts_of(folder, clip):
    return store_of(folder, clip).texts(clip)
