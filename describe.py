"""Sec. 4.1: an MLLM describes each frame, and frozen BERT, ψ_de, turns each text into a feature.

    torchrun --nproc_per_node 4 describe.py     the paper's run

On a laptop:

    python describe.py --data DIR --mllm HuggingFaceTB/SmolVLM-256M-Instruct --every 16

Start reading at `MLLM`. Neither model is ever trained, so this runs once, and stores each frame's
text and feature in OUT/descriptions. The same command resumes it, with any number of ranks.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BatchFeature,
    LlavaOnevisionProcessor,
)

from model import average
from support import cli, hub, ranks
from support.console import LEADER
from support.descriptions import pipeline
from support.descriptions.jobs import Description, Job, Recipe
from support.descriptions.options import TaskOptions
from support.descriptions.task import Task
from support.errors import UserError
from support.options import require_not_negative, require_positive
from support.speed.linear import replace_linears
from support.speed.strides import generate_in_strides


@dataclass(frozen=True)
class Options(TaskOptions):
    """What decides a description and its feature. TaskOptions adds the data and the machine."""

    mllm: str = "llava-hf/llava-onevision-qwen2-7b-ov-hf"
    """The MLLM: a Hugging Face ID or a folder (Table 4)."""
    prompt: str = "3"
    """The prompt p: 1 to 6 for those of Fig. 3 (Table 5), or your own text. The paper's is 3:
    "Describe only the motion and gestures of the person in the image focus on hands and face."
    """
    max_new_tokens: int = 256
    """The longest description."""
    every: int = 1
    """Describe only one frame in so many, and give the others their nearest description."""
    video_frames: int | None = None
    """Describe each clip once, as a video of so many frames (Table C.1)."""
    frame_size: int | None = None
    """Resize frames to a square with this side, or with 0 leave them. By default, as in the paper,
    PHOENIX14T's are left and CSL-Daily's get 256. Others shrink to the size the MLLM works at."""
    encoder: str = "google-bert/bert-base-cased"
    """ψ_de, which embeds the descriptions (Table 6)."""
    pooling: Literal["cls", "mean"] = "cls"
    """Take ψ_de's feature of the [CLS] token, or the mean over all tokens (Table 6)."""

    def check(self) -> None:
        super().check()
        require_positive(self, "max_new_tokens", "every", "video_frames")
        require_not_negative(self, "frame_size")
        if self.server and self.video_frames:
            raise UserError("--server takes single frames, so it does not go with --video-frames.")


class MLLM:
    """Frames and the prompt p in, descriptions d out.

    `recipe` holds the options above, with the prompt's text in the place of its number.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.max_new_tokens = recipe.max_new_tokens
        self.kind = "video" if recipe.video_frames else "image"  # "video" is Table C.1

        # The processor turns pictures and text into the model's tensors.
        self.processor = hub.load(AutoProcessor, recipe.mllm)
        if not hasattr(self.processor, f"{self.kind}_processor"):
            raise UserError(f"{recipe.mllm} does not take {self.kind}s.")
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # SmolVLM would otherwise enlarge each frame to 17 tiles.
            self.processor.image_processor.do_image_splitting = False

        # With the padding on the left, every reply in a batch starts at the same position.
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # Pixtral has none

        self.chat = self.as_chat(recipe.prompt)

        # On a GPU, the paper's MLLM runs in fp16, as in the authors' code. bf16 gives other texts.
        dtype = torch.float32
        if device.type == "cuda":
            is_papers = isinstance(self.processor, LlavaOnevisionProcessor)
            dtype = torch.float16 if is_papers else ranks.autocast_type()
        self.model = hub.load_model(
            AutoModelForImageTextToText, recipe.mllm, dtype=dtype, device_map=device
        )
        replace_linears(self.model)  # the same products, faster on a CPU

    def as_chat(self, prompt: str) -> str:
        """A user's turn, with a place for the picture and then p, in the MLLM's own format."""
        if not self.processor.chat_template:  # Video-LLaVA has none
            return f"USER: <{self.kind}>\n{prompt} ASSISTANT:"
        content = [{"type": self.kind}, {"type": "text", "text": prompt}]
        turn = {"role": "user", "content": content}
        return self.processor.apply_chat_template([turn], add_generation_prompt=True)

    def prepare(self, jobs: list[Job]) -> BatchFeature:
        """The model's inputs for a batch. A job is one frame, or for Table C.1 a few."""
        pictures: dict[str, Any] = {}
        if self.kind == "image":
            pictures["images"] = [[Image.fromarray(job.frames[0])] for job in jobs]
        else:
            pictures["videos"] = [np.stack(job.frames) for job in jobs]
            pictures["do_sample_frames"] = False

        chats = [self.chat] * len(jobs)
        return self.processor(text=chats, padding=True, return_tensors="pt", **pictures)

    def describe(self, inputs: BatchFeature) -> list[Description]:
        """The MLLM's reply to each of the prepared jobs."""
        inputs = inputs.to(self.model.device, self.model.dtype)

        # Greedy decoding: always the likeliest token.
        generate = functools.partial(self.model.generate, do_sample=False, num_beams=1)

        # This gives the new tokens of generate(**inputs, max_new_tokens=...). It asks for a few at
        # a time, so that the replies which have ended can leave the batch.
        replies = generate_in_strides(generate, inputs, self.max_new_tokens, self.model)

        descriptions = []
        for reply in replies:
            text = self.processor.decode(reply.tokens, skip_special_tokens=True)
            descriptions.append(Description(text.strip(), reply.is_cut))
        return descriptions


class DescriptionEncoder:
    """ψ_de: descriptions d in, features D out. It is the first half of F.1 line 6."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.pooling = recipe.pooling

        self.tokenizer = hub.load(AutoTokenizer, recipe.encoder)
        if self.pooling == "cls" and self.tokenizer.cls_token is None:
            raise UserError(f"{recipe.encoder} has no [CLS] token; add --pooling mean.")
        self.tokenizer.padding_side = "right"  # so that [CLS] is always at position 0
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

        model = hub.load_model(AutoModel, recipe.encoder)
        if model.config.is_encoder_decoder:  # Table 6's mBART
            model = model.get_encoder()
        self.model = model.to(device)
        replace_linears(self.model)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> np.ndarray:
        """A feature for each text: (texts, C̄)."""
        texts = [text or "." for text in texts]  # Table 6's Qwen2 cannot embed an empty text
        inputs = self.tokenizer(
            texts, padding=True, truncation=True, max_length=512, return_tensors="pt"
        )
        inputs = inputs.to(self.model.device)
        states = self.model(**inputs).last_hidden_state  # (texts, tokens, C̄)

        D = states[:, 0]  # the feature of [CLS]
        if self.pooling == "mean":  # Table 6
            D = average(states, inputs.attention_mask)
        return D.cpu().numpy()


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    device = ranks.start()
    task = Task(args, cli.typed_flags(argv))

    @functools.cache
    def load_mllm() -> MLLM:
        """It takes minutes to load, so that is left until there is a frame to describe."""
        return MLLM(task.recipe, device)

    # Under torchrun, the first process reads and stores. The others only describe what it sends.
    if not LEADER:
        pipeline.help_first_rank(load_mllm, task.recipe, args)
        return

    with task.open_store() as store:
        # Frames to descriptions d. The pipeline calls MLLM.prepare and MLLM.describe on each batch.
        jobs = store.frames_without_text()
        for descriptions in pipeline.describe(jobs, load_mllm, task.recipe, args):
            store.add_texts(descriptions)

        # Descriptions d to features D.
        if store.lacks_features():
            psi_de = DescriptionEncoder(task.recipe, device)
            for ids, texts in store.texts_without_features(batch_size=64):
                store.add_features(ids, psi_de(texts))


if __name__ == "__main__":
    main()
