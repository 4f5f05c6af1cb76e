"""Sec. 4.1: an MLLM describes each frame, and frozen BERT (ψ_de) turns each description into a feature.

    torchrun --nproc_per_node 4 describe.py     the paper's run
    python describe.py --data DIR --mllm HuggingFaceTB/SmolVLM-256M-Instruct --every 16     on a laptop

Run the same command again to resume, with any number of ranks. Identical frames are described once.
"""

import hashlib
import re
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from model import average
from support import files, hub, inference, memory, ranks, server
from support.authors import AuthorsDescriptions
from support.cli import LEADER, UserError, command, progress, say
from support.datasets import SPLITS, DataOptions, Dataset, split_named
from support.descriptions import FILE, Descriptions, Store, Writer, digest, find_descriptions, nearest, select, views
from support.video import Clip

PROMPTS = tomllib.loads((Path(__file__).parent / "support/prompts.toml").read_text("utf-8"))  # those of Fig. 3
TEXT_SETTINGS = ("mllm", "prompt", "every", "video_frames", "frame_size", "max_new_tokens")
Reply = tuple[int, str, bool]  # a job's id, its description, and whether that was cut at --max-new-tokens


@dataclass(eq=False)
class Job:
    id: int  # in the store
    frames: list[np.ndarray]  # one, or for Table C.1 a few
    where: str = ""


@dataclass
class Options(DataOptions):
    splits: Annotated[str, "those to describe; with a mapper, train,dev is enough"] = "train,dev,test"
    mllm: Annotated[str, "a Hugging Face ID or a folder (Table 4)"] = "llava-hf/llava-onevision-qwen2-7b-ov-hf"
    prompt: Annotated[str, "1 to 6 for those of Fig. 3 (Table 5), or your own text"] = "3"
    every: Annotated[int, "describe every Nth frame, and give the others their nearest description", "> 0"] = 1
    video_frames: Annotated[int | None, "describe each clip once, as a video of N frames (Table C.1)", "> 0"] = None
    frame_size: Annotated[int | None, "resize frames to N x N; 0 does not (default: see docs/data.md)", ">= 0"] = None
    max_new_tokens: Annotated[int, "the longest description", "> 0"] = 256
    encoder: Annotated[str, "ψ_de, which embeds the descriptions (Table 6)"] = "google-bert/bert-base-cased"
    pooling: Annotated[Literal["cls", "mean"], "ψ_de's first token, or the mean of its tokens (Table 6)"] = "cls"
    texts_from: Annotated[str | None, "embed the texts of another run, or of the authors' files"] = None
    batch_size: Annotated[int | None, "frames at a time, or requests in flight (GPU 64, CPU 32)", "> 0"] = None
    server: Annotated[str | None, "URL of an OpenAI-compatible server that runs --mllm, such as vLLM"] = None
    timeout: Annotated[float, "seconds to wait for one reply of the server", "> 0"] = 300
    retries: Annotated[int, "further tries for a request that fails", ">= 0"] = 5


class MLLM:
    """Frames and the prompt p in, descriptions d out."""

    def __init__(self, args: Options, device: torch.device) -> None:
        self.args, self.kind = args, "video" if args.video_frames else "image"
        self.processor = hub.load(AutoProcessor, args.mllm)
        dtype = ranks.autocast_type() if device.type == "cuda" else torch.float32
        self.model = hub.load_model(AutoModelForImageTextToText, args.mllm, dtype, device_map=device)
        inference.replace_linears(self.model)
        self.inputs = lru_cache(2)(self.preprocess)  # of this batch, and of the next
        # These families go on from a cache alone. Others keep more for each reply, so theirs stay to the end.
        self.stride = 4 if re.search("llava|idefics3|smolvlm", self.model.config.model_type) else args.max_new_tokens
        if not hasattr(self.processor, f"{self.kind}_processor"):
            raise UserError(f"{args.mllm} does not take {self.kind}s.")
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge a frame to 17 tiles
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "left"  # so that every reply starts at the same position
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # Pixtral has none
        self.text = f"USER: <{self.kind}>\n{args.prompt} ASSISTANT:"  # for Video-LLaVA, which has no template
        if self.processor.chat_template:
            message = {"role": "user", "content": [{"type": self.kind}, {"type": "text", "text": args.prompt}]}
            self.text = self.processor.apply_chat_template([message], add_generation_prompt=True)

    def preprocess(self, *jobs: Job) -> Any:
        if self.kind == "image":
            media: dict[str, Any] = {"images": [[Image.fromarray(job.frames[0])] for job in jobs]}
        else:
            media = {"videos": [np.stack(job.frames) for job in jobs], "do_sample_frames": False}
        return self.processor(text=[self.text] * len(jobs), padding=True, return_tensors="pt", **media)

    def __call__(self, jobs: list[Job]) -> list[Reply]:
        """Greedy decoding, a few tokens at a time. In between, the replies that have ended leave the batch."""
        inputs = dict(self.inputs(*jobs).to(self.model.device, self.model.dtype))
        eos, start, replies = self.model.generation_config.eos_token_id or -1, inputs["input_ids"].shape[1], []
        for left in range(self.args.max_new_tokens, 0, -self.stride):
            greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": min(left, self.stride)}
            out = self.model.generate(**inputs, **greedy, return_dict_in_generate=True)
            (_, ids), (name, kept) = out.items()  # the keys and values, whose name transformers has changed
            tokens = ids[:, start:].cpu()
            going = (~torch.isin(tokens, torch.tensor(eos)).any(1)).tolist()
            rows = [b for b in range(len(jobs)) if going[b] and left > self.stride]
            texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
            replies += [(job.id, texts[b].strip(), going[b]) for b, job in enumerate(jobs) if b not in rows]
            if not rows:
                break
            if len(rows) < len(jobs):
                kept.batch_select_indices(torch.tensor(rows, device=self.model.device))
            jobs, mask = [jobs[b] for b in rows], F.pad(inputs["attention_mask"][rows], (0, self.stride), value=1)
            inputs = {"input_ids": ids[rows], "attention_mask": mask, name: kept}
        return replies


class DescriptionEncoder:
    """ψ_de: descriptions d in, features D out, (descriptions, C̄)."""

    def __init__(self, args: Options, device: torch.device) -> None:
        self.tokenizer, model = hub.load(AutoTokenizer, args.encoder), hub.load_model(AutoModel, args.encoder)
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
        inference.replace_linears(self.model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side, self.pooling = "right", args.pooling

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> np.ndarray:
        texts = [text or "." for text in texts]  # Qwen2 adds no special token, so it cannot embed an empty reply
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        states = self.model(**inputs.to(self.model.device)).last_hidden_state
        return (states[:, 0] if self.pooling == "cls" else average(states, inputs.attention_mask)).cpu().numpy()


def new_jobs(clips: list[Clip], store: Writer) -> Iterator[Job]:
    """Each frame that has no description yet, once. It is one stream, so batches fill across clips."""
    for clip in progress([clip for clip in clips if not store.has_texts(clip)], "describing", unit="clip"):
        ids = []
        for t, frames in views(clip, store.settings):
            i, is_new = store.claim(digest(frames))
            ids.append(i)
            if is_new:
                yield Job(i, frames, f"frame {t + 1} of {clip.name}")
        store.add_clip(clip, nearest(ids, clip, store.settings["every"]))


def copy_texts(clips: list[Clip], source: AuthorsDescriptions, store: Writer) -> None:
    for clip in progress(clips, "copying texts", unit="clip"):
        texts = source.texts(clip)
        ids = [store.claim(hashlib.sha256(text.encode()).digest())[0] for text in texts]
        store.add_clip(clip, np.array(ids))
        store.add_texts(dict(zip(ids, texts, strict=True)))


def describe(jobs: Iterator[Job], args: Options, device: torch.device) -> Iterator[list[Reply]]:
    """Yield the descriptions as they come. The first rank has the jobs, and each runs the MLLM on its share."""
    batch_size = args.batch_size or (64 if device.type == "cuda" or args.server else 32)
    if args.server:
        yield from server.describe(jobs, args, batch_size)
        return
    mllm = cache(lambda: MLLM(args, device))  # loaded only if there is work for it

    def fetch() -> list[Job] | None:
        batch = ranks.broadcast(list(islice(jobs, batch_size * ranks.SIZE)))
        if mine := list(ranks.share(batch)):
            mllm().inputs(*mine)
        return mine if batch else None

    mine, answer = fetch(), memory.InHalves(lambda jobs: mllm()(jobs))
    with ThreadPoolExecutor(1) as thread:
        while mine is not None:
            coming = thread.submit(fetch)  # the next batch is decoded and preprocessed while the MLLM works
            replies, mine = answer(mine) if mine else [], coming.result()
            yield ranks.collect(replies)  # only now, as one thread at a time may use the store or talk to other ranks


def default_frame_size(args: Options, layout: str) -> Any:
    """An existing store's, or the paper's for its data sets. Other frames shrink to what the vision tower sees."""
    with suppress(UserError):
        return Store(Path(args.out, "descriptions")).settings.get("frame_size", 0)
    if layout in ("PHOENIX14T", "CSL-Daily") or args.texts_from:
        return 256 if layout == "CSL-Daily" else 0
    tower = None if args.server else getattr(hub.load(AutoConfig, args.mllm), "vision_config", None)
    return f"within {getattr(tower, 'image_size', 384)}"


def store_settings(args: Options, dataset: Dataset, source: Descriptions | None) -> dict[str, Any]:
    """The settings that the store is stamped with. Those of --texts-from hold for its texts."""
    if args.prompt.strip().isdecimal() and args.prompt.strip() not in PROMPTS:
        raise UserError("--prompt takes 1 to 6, or a text.")
    if args.server and args.video_frames:
        raise UserError("--server takes single frames, so it does not go with --video-frames.")
    args.prompt = PROMPTS.get(args.prompt.strip(), args.prompt)
    if args.frame_size is None:
        args.frame_size = default_frame_size(args, dataset.layout)
    given = source.settings if source else {}
    for name in given.keys() & set(TEXT_SETTINGS):
        if name in args.typed and getattr(args, name) != given[name]:
            raise UserError(f"the texts in {args.texts_from} were made with another {name}.")
        setattr(args, name, given[name])
    return {name: getattr(args, name) for name in (*TEXT_SETTINGS, "encoder", "pooling")}


@command
def main(args: Options) -> None:
    device, folder = ranks.start(), Path(args.out, "descriptions")
    dataset, source = Dataset(args), find_descriptions(args.texts_from) if args.texts_from else None
    settings = store_settings(args, dataset, source)
    if not LEADER:  # the other ranks only answer
        for _ in describe(iter([]), args, device):
            pass
        return
    splits = {split_named(word, "--splits") for word in re.findall(r"[^\s,;]+", args.splits) or [""]}
    splits &= set(source.splits if isinstance(source, AuthorsDescriptions) else SPLITS)
    clips = [clip for split in dataset.splits if split in splits for clip in dataset.clips(split)]
    with files.lock(folder), files.connect(folder / FILE) as db:
        store = Writer(db, folder / FILE, settings, source.path if isinstance(source, Store) else None)
        if isinstance(source, AuthorsDescriptions):
            copy_texts(clips, source, store)
        if args.server:
            store.forget_blank_texts()
        cut: list[bool] = []
        for replies in describe(new_jobs(clips, store), args, device):
            store.add_texts({i: text for i, text, _ in replies})
            cut += [is_cut for *_, is_cut in replies]
        if ids := store.without_features():
            psi_de = DescriptionEncoder(args, device)
            for start in progress(range(0, len(ids), 64), "embedding", unit="batch"):
                batch = ids[start : start + 64]
                store.add_features(batch, psi_de(select(db, "frames", "text", batch)))  # F.1 line 6
    say(f"{folder} covers {len(clips)} clips, with {len(cut)} new descriptions and {len(ids)} new features.")
    say(f"{sum(cut)} of the new descriptions were cut at --max-new-tokens {args.max_new_tokens}.")


if __name__ == "__main__":
    main()
