"""Sec. 4.1: an MLLM describes each frame, and frozen BERT (ψ_de) turns each description into a feature.

    torchrun --nproc_per_node 4 describe.py     the paper's run
    python describe.py --data DIR --mllm HuggingFaceTB/SmolVLM-256M-Instruct --every 16     on a laptop

Run the same command again to resume, with any number of ranks. Identical frames are described once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from support import hub, ranks, server, video
from support.cli import LEADER, Argv, UserError, command, parse, progress, say
from support.datasets import Clip, DataOptions, Dataset
from support.descriptions import Store, Writer, writing
from support.memory import InHalves

# Quoted from Fig. 3 of the paper (Kim, Jeon, Bae and Kim), with its spelling.
EXAMPLE = "Describe the motion in this image. Example: Q: Describe the motion in this image. A: "
PROMPTS = {
    "1": "Describe this image.",
    "2": "Describe the motion in this image.",
    "3": "Describe only the motion and gestures of the person in the image focus on hands and face.",
    "4": "This is a frame from a sign language video, and it's important to capture details such as hand gestures and "
    "facial expressions accurately. Please identify and describe the specific motion in this frame, including hand "
    "position, movement, shape and any relevant facial expressions or emotions shown.",
    "5": EXAMPLE + "In this image, the right hand is raised to chest level, with fingers slightly bent. The palm is "
    "facing the body, while the left hand remains still near the waist, forming a fist. The person's facial expression "
    "shows concentration, with slightly furrowed brows and lips pressed together.",
    "6": EXAMPLE + "Right hand: Raised to chest level, with fingers slightly bent. The palm is facing the body. Left "
    "hand: Remains still near the wairs, forming a fist. Face: Concentrated expression with slightly furrowed brows "
    "and lips pressed together.",
}
TEXT_SETTINGS = ("mllm", "prompt", "every", "video_frames", "frame_size", "max_new_tokens")
Job = tuple[int, list[np.ndarray]]  # an id in the store, and the frame to describe (or, for Table C.1, the frames)


@dataclass
class Options(DataOptions):
    mllm: Annotated[str, "a Hugging Face ID or a folder (Table 4)"] = "llava-hf/llava-onevision-qwen2-7b-ov-hf"
    prompt: Annotated[str, "1 to 6 for those of Fig. 3 (Table 5), or your own text"] = "3"
    every: Annotated[int, "describe every Nth frame, and give the others their nearest description", "> 0"] = 1
    video_frames: Annotated[int | None, "describe each clip once, as a video of N frames (Table C.1)", "> 0"] = None
    frame_size: Annotated[int | None, "resize frames to N x N; 0 leaves them (default: 256 for CSL-Daily)", ">= 0"] = (
        None
    )
    max_new_tokens: Annotated[int, "the longest description", "> 0"] = 256
    encoder: Annotated[str, "ψ_de, which embeds the descriptions (Table 6)"] = "google-bert/bert-base-cased"
    pooling: Annotated[Literal["cls", "mean"], "ψ_de's first token, or the mean of its tokens (Table 6)"] = "cls"
    texts_from: Annotated[str | None, "take the texts from another run's descriptions, to embed them anew"] = None
    batch_size: Annotated[int | None, "frames at a time, or requests in flight (GPU 64, CPU 16)", "> 0"] = None
    server: Annotated[str | None, "URL of an OpenAI-compatible server that runs --mllm, such as vLLM"] = None
    timeout: Annotated[float, "seconds to wait for one reply of the server", "> 0"] = 300
    retries: Annotated[int, "further tries for a request that fails", ">= 0"] = 5


class MLLM:
    """Frames and the prompt p in, descriptions d out."""

    def __init__(self, args: Options, device: torch.device) -> None:
        self.args, self.kind = args, "video" if args.video_frames else "image"
        self.in_halves = InHalves(self.generate)
        self.processor = hub.load(AutoProcessor, args.mllm)
        self.model = hub.load_model(AutoModelForImageTextToText, args.mllm, ranks.autocast_type(), device_map=device)
        if not hasattr(self.processor, f"{self.kind}_processor"):
            raise UserError(f"{args.mllm} does not take {self.kind}s.")
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge a frame to 17 tiles
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "left"  # so that every reply starts at the same position
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # Pixtral has none
        if self.processor.chat_template:
            message = {"role": "user", "content": [{"type": self.kind}, {"type": "text", "text": args.prompt}]}
            self.text = self.processor.apply_chat_template([message], add_generation_prompt=True)
        else:  # Video-LLaVA
            self.text = f"USER: <{self.kind}>\n{args.prompt} ASSISTANT:"

    def __call__(self, jobs: list[Job]) -> list[tuple[int, str]]:
        return self.in_halves(jobs)

    def generate(self, jobs: list[Job]) -> list[tuple[int, str]]:
        if self.kind == "image":
            media: dict[str, Any] = {"images": [[Image.fromarray(frames[0])] for _, frames in jobs]}
        else:
            media = {"videos": [np.stack(frames) for _, frames in jobs], "do_sample_frames": False}
        inputs = self.processor(text=[self.text] * len(jobs), padding=True, return_tensors="pt", **media)
        inputs = inputs.to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=self.args.max_new_tokens)
        replies = self.processor.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [(i, reply.strip()) for (i, _), reply in zip(jobs, replies, strict=True)]


class DescriptionEncoder:
    """ψ_de: descriptions d in, features D out, (descriptions, C̄)."""

    def __init__(self, args: Options, device: torch.device) -> None:
        self.tokenizer, model = hub.load(AutoTokenizer, args.encoder), hub.load_model(AutoModel, args.encoder)
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side, self.pooling = "right", args.pooling

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> np.ndarray:
        texts = [text or "." for text in texts]  # Qwen2 adds no special token, so it cannot embed an empty reply
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        inputs = inputs.to(self.model.device)
        states, mask = self.model(**inputs).last_hidden_state, inputs.attention_mask[..., None]
        D = states[:, 0] if self.pooling == "cls" else (states * mask).sum(1) / mask.sum(1)
        return D.cpu().numpy()


def views(clip: Clip, args: Options) -> Iterator[list[np.ndarray]]:
    """What the MLLM is shown of a clip: every Nth frame on its own, or one video of a few frames."""
    T, size = clip.frames, args.frame_size
    wanted = np.linspace(0, T - 1, args.video_frames).round().astype(int).tolist() if args.video_frames else []
    indices = sorted(set(wanted)) or range(0, T, args.every)
    frames = video.read_frames(clip.path, T, indices)
    if size:
        frames = (np.array(Image.fromarray(frame).resize((size, size))) for frame in frames)
    if wanted:
        by_index = dict(zip(indices, frames, strict=True))
        yield [by_index[t] for t in wanted]
    else:
        yield from ([frame] for frame in frames)


def new_jobs(clips: list[Clip], store: Writer, args: Options) -> Iterator[Job]:
    """Each frame that has no description yet, once. It is one stream, so batches fill across clips."""
    for clip in progress([clip for clip in clips if not store.has_texts(clip)], "describing", unit="clip"):
        ids = []
        for frames in views(clip, args):
            i, is_new = store.claim(frames)
            ids.append(i)
            if is_new:
                yield i, frames
        nearest = (min((t + (args.every - 1) // 2) // args.every, len(ids) - 1) for t in range(clip.frames))
        store.add_clip(clip, [ids[k] for k in nearest])


def describe(jobs: Iterator[Job], args: Options, device: torch.device) -> Iterator[list[tuple[int, str]]]:
    """Yield the descriptions as they come. The first rank hands out the jobs, and every rank runs the MLLM."""
    batch_size = args.batch_size or (64 if device.type == "cuda" or args.server else 16)
    if args.server:
        yield from server.describe(jobs, args, batch_size)
        return
    mllm = None
    for mine in ranks.scatter(jobs, batch_size):
        mllm = mllm or MLLM(args, device)  # loaded only if there is work for it
        yield ranks.collect(mllm(mine) if mine else [])


def store_settings(args: Options, dataset: Dataset, source: Store | None) -> dict[str, Any]:
    """The settings that the store is stamped with. Those of --texts-from hold for its texts."""
    if args.prompt.strip().isdecimal() and args.prompt.strip() not in PROMPTS:
        raise UserError("--prompt takes 1 to 6, or a text.")
    if args.server and args.video_frames:
        raise UserError("--server takes single frames, so it does not go with --video-frames.")
    args.prompt = PROMPTS.get(args.prompt.strip(), args.prompt)
    if args.frame_size is None:
        args.frame_size = 256 if dataset.layout == "CSL-Daily" else 0
    if source:
        for name in TEXT_SETTINGS:
            if name in args.typed and getattr(args, name) != source.settings[name]:
                raise UserError(f"the texts in {args.texts_from} were made with another {name}.")
            setattr(args, name, source.settings[name])
    return {name: getattr(args, name) for name in (*TEXT_SETTINGS, "encoder", "pooling")}


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    device, dataset, folder = ranks.start(), Dataset(args), Path(args.out, "descriptions")
    source = Store(Path(args.texts_from)) if args.texts_from else None
    settings = store_settings(args, dataset, source)
    if not LEADER:  # the other ranks only answer
        for _ in describe(iter([]), args, device):
            pass
        return
    clips = [clip for split in dataset.splits for clip in dataset.clips(split)]
    with writing(folder, settings, source) as store:
        count = 0
        for texts in describe(new_jobs(clips, store, args), args, device):
            store.add_texts(texts)
            count += len(texts)
        if ids := store.without_features():
            psi_de = DescriptionEncoder(args, device)
            for start in progress(range(0, len(ids), 64), "embedding", unit="batch"):
                batch = ids[start : start + 64]
                store.add_features(batch, psi_de(store.texts(batch)))  # F.1 line 6
    say(f"{folder} covers {len(clips)} clips, with {count} new descriptions and {len(ids)} new features.")


if __name__ == "__main__":
    main()
