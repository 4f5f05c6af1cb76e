"""Data and models of the real sizes with random content, which need no download."""

import csv
import math
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import files
from support.descriptions.jobs import Recipe
from support.descriptions.store import FILE
from support.descriptions.writer import Writer
from support.options import DataOptions
from support.reading.corpus import Corpus

# Every fifth percentile of the clip lengths in PHOENIX14T's dev and test splits.
QUANTILES = [16, 37, 47, 56, 64, 73, 80, 87, 92, 97, 102]
QUANTILES += [107, 112, 117, 123, 130, 139, 149, 161, 180, 272]
# With the special tokens, these are about the 2,200 that PHOENIX14T's training text uses.
WORDS = [f"w{i}" for i in range(2196)]
MBART_LARGE = {
    "d_model": 1024,
    "layers": 12,
    "attention_heads": 16,
    "ffn_dim": 4096,
    "vocab": 250_054,
}


def lengths(count: int, rng: np.random.Generator) -> list[int]:
    """Clip lengths as in PHOENIX14T, in random order: one from each of `count` quantiles."""
    shares = (rng.permutation(count) + rng.random(count)) / count
    drawn = np.interp(shares, np.linspace(0, 1, len(QUANTILES)), QUANTILES)
    return [round(T) for T in drawn]


def picture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Smooth shapes with a little noise. At 260 x 210 its PNG has 40 kB, as PHOENIX14T's do."""
    coarse = Image.fromarray(rng.integers(0, 250, (3, 3, 3), np.uint8))
    smooth = coarse.resize((width, height), Image.Resampling.BILINEAR)
    noise = rng.random((height, width, 1)) < 0.25
    return np.array(smooth) + noise.astype(np.uint8)


def write_video(path: Path, frames: Any, codec: str = "libx264", **options: str) -> None:
    with av.open(str(path), "w", container_options=options) as container:
        stream: Any = container.add_stream(codec, rate=25)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def write_clip(path: Path, T: int, height: int, width: int, kind: str, seed: int) -> None:
    """T distinct frames: an mp4 file, or a folder of png or jpg files."""
    base = picture(np.random.default_rng(seed), height, width)
    frames = [np.roll(base, (t, t // height), (0, 1)) for t in range(T)]
    if kind == "mp4":
        return write_video(path, frames)
    path.mkdir(parents=True)
    for t, frame in enumerate(frames):
        Image.fromarray(frame).save(path / f"images{t + 1:04}.{kind}", quality=90)


def write_table(path: Path, rows: list[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("video", "text"), *rows])


def write_dataset(
    folder: Path,
    splits: dict[str, list[int]],
    shape: tuple[int, int] = (260, 210),
    kind: str = "png",
    made: dict[tuple, Path] | None = None,
) -> None:
    """Clips of these lengths, with 21 tokens each as in PHOENIX14T.

    Clips of one length, shape and kind are copies. `made` has those that an earlier call wrote.
    """
    made = {} if made is None else made
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    suffix = ".mp4" if kind == "mp4" else ""

    originals = {}  # for each clip's path, the path of the first such clip
    writing = []
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for split, lengths in splits.items():
            rows = []
            for n, T in enumerate(lengths):
                path = folder / f"{split}{n}{suffix}"
                originals[path] = made.setdefault((T, shape, kind), path)
                if originals[path] == path:
                    writing.append(threads.submit(write_clip, path, T, *shape, kind, seed=T))
                rows.append((path.name, " ".join(rng.choices(WORDS, k=19))))
            write_table(folder / f"{split}.csv", rows)
    for written in writing:
        written.result()  # raises its error, if it had one

    for path, original in originals.items():
        if path == original:
            continue
        if kind == "mp4":
            shutil.copy(original, path)
        else:
            shutil.copytree(original, path, copy_function=os.link)


def write_descriptions(data: Path, folder: Path, width: int = 768) -> None:
    rng = np.random.default_rng(0)
    corpus = Corpus(DataOptions(data=str(data), out=str(folder)))
    clips = corpus.clips(corpus.splits)
    with files.connect(folder / FILE) as db:
        store = Writer(db, folder / FILE, Recipe(mllm="random"), clips)
        for clip in clips:
            ids = [store.row_for(rng.bytes(16))[0] for _ in range(clip.frames)]
            store.add_clip(clip, np.array(ids))
            store.set_texts({i: f"description {i}" for i in ids})
            store.add_features(ids, rng.normal(size=(len(ids), width)))


def mbart_config(d_model: int, vocab: int, **each_side: int) -> Any:
    sizes = {}
    for key, value in each_side.items():
        sizes[f"encoder_{key}"] = value
        sizes[f"decoder_{key}"] = value
    return hf.MBartConfig(
        vocab_size=vocab, d_model=d_model, activation_function="relu", scale_embedding=True, **sizes
    )


def write_mbart(folder: Path, sizes: dict[str, int]) -> None:
    further = sizes["vocab"] - len(WORDS) - 57  # the special tokens and the languages are 57
    words = WORDS + [f"x{i}" for i in range(further)]
    pieces = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0)] + [(f"▁{word}", -1.0) for word in words]
    hf.MBart50Tokenizer(vocab=pieces).save_pretrained(folder)
    torch.manual_seed(0)
    hf.MBartForConditionalGeneration(mbart_config(**sizes)).save_pretrained(folder)


# LLaVA-OneVision: the paper's 7B, one of about the size of SmolVLM-256M, and a toy.
LLAVA = {
    "7B": {"text": (3584, 18944, 28, 28, 4, 152_128), "vision": (1152, 4304, 26, 16, 384, 14)},
    "small": {"text": (576, 1536, 30, 9, 3, 49_280), "vision": (768, 3072, 12, 12, 128, 16)},
    "tiny": {"text": (32, 64, 2, 4, 2, 300), "vision": (32, 64, 1, 4, 32, 8)},
}


def llava(size: str) -> tuple[Any, Any]:
    """The real LLaVA-OneVision processor and model classes."""
    width, ffn, layers, heads, kv_heads, vocab = LLAVA[size]["text"]
    v_width, v_ffn, v_layers, v_heads, side, patch = LLAVA[size]["vision"]
    special = ["<pad>", "<|im_end|>", "<unk>", "<image>", "<video>"]
    words = special + [f"w{i}" for i in range(vocab - len(special))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.decoder = decoders.WordPiece()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token=special[0],
        eos_token=special[1],
        extra_special_tokens=special[3:],
    )
    grid = [[side, side], [side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
    if size == "small":
        grid = [[side, side]]
    square = {"height": side, "width": side}
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=square, image_grid_pinpoints=grid),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=square),
        num_image_tokens=math.floor(side / patch) ** 2,
        vision_feature_select_strategy="full",
        chat_template="user {% for part in messages[0].content %}"
        "{{ part.text if part.type == 'text' else '<' + part.type + '>' }} {% endfor %}assistant",
    )

    def sizes(width: int, ffn: int, layers: int, heads: int) -> dict[str, int]:
        return {
            "hidden_size": width,
            "intermediate_size": ffn,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
        }

    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(
            **sizes(v_width, v_ffn, v_layers, v_heads),
            image_size=side,
            patch_size=patch,
            vision_use_head=False,
        ),
        text_config=hf.Qwen2Config(
            **sizes(width, ffn, layers, heads), num_key_value_heads=kv_heads, vocab_size=vocab
        ),
        image_token_index=3,
        video_token_index=4,
        image_grid_pinpoints=grid,
    )
    torch.manual_seed(0)
    model = hf.LlavaOnevisionForConditionalGeneration(config).eval()
    model.generation_config.update(pad_token_id=0, eos_token_id=1)
    return processor, model
