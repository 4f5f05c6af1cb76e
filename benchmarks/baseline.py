"""The authors' recipe for each stage, on this project's network. run.py measures against it.

Keep it faithful: a slower baseline makes every ratio false. docs/performance.md lists what it does.
"""

import copy
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision import transforms
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from model import MMSLT, freeze
from pretrain import alignment_loss
from support.language import Tokenizer
from support.reading.clips import Clip
from support.reading.workers import default_count, start_method

TOKENS = 21  # in a PHOENIX14T translation. Random weights never write </s>, so this is the limit.
NORMALISE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def decode(path: Path) -> Iterator[Image.Image]:
    if path.is_dir():
        for file in sorted(path.iterdir()):
            yield Image.open(file).convert("RGB")
        return
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for frame in container.decode(video=0):
            yield Image.fromarray(frame.to_ndarray(format="rgb24"))


def load_clip(clip: Clip, size: int, draw: int | None) -> Tensor:
    """Pillow rotates, resizes and shifts each frame, or not, as the three bits of `draw` say."""
    rng = random.Random(draw)
    side = round(size * 256 / 224)
    angle = rng.uniform(-30, 30)
    scale = rng.uniform(0.8, 1.2)
    shift = (1, 0, rng.randint(-10, 10), 0, 1, rng.randint(-10, 10))
    left = top = (side - size) // 2
    if draw is not None:
        left = rng.randint(0, side - size)
        top = rng.randint(0, side - size)

    frames = torch.zeros(clip.frames, 3, size, size)
    for t, image in enumerate(decode(clip.path)):
        if draw and draw & 1:
            image = image.rotate(angle)
        if draw and draw & 2:
            scaled = (int(image.width * scale), int(image.height * scale))
            image = image.resize(scaled, Image.Resampling.NEAREST)
        if draw and draw & 4:
            image = image.transform(image.size, Image.Transform.AFFINE, shift)
        pixels = NORMALISE(image.resize((side, side)))
        frames[t] = pixels[:, top : top + size, left : left + size]
    return frames


def collate(
    items: list[tuple[int, Clip]], size: int, training: bool
) -> tuple[Tensor, list[int], list[Clip]]:
    """Copy the edge frames, and join the batch in float32."""
    videos = []
    for draw, clip in items:
        frames = load_clip(clip, size, draw if training else None)
        before = frames[:1].expand(8, -1, -1, -1)
        after = frames[-1:].expand(8 + -len(frames) % 4, -1, -1, -1)
        videos.append(torch.cat([before, frames, after]))
    lengths = [len(video) for video in videos]
    return torch.cat(videos), lengths, [clip for _, clip in items]


def batches(
    clips: list[Clip], batch_size: int, size: int, training: bool, workers: int | None = None
) -> DataLoader:
    items: Any = list(enumerate(clips))
    workers = default_count() if workers is None else workers
    return DataLoader(
        items,
        batch_size,
        collate_fn=partial(collate, size=size, training=training),
        num_workers=workers,
        multiprocessing_context=start_method(workers),  # as in the Python that the authors used
        pin_memory=torch.cuda.is_available(),
    )


def encode(model: Any, frames: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """D̂, M and its mask. The edge copies go through the ResNet, and padding through the adapter."""
    V = model.psi_vis.backbone(frames.to(model.log_tau.device, non_blocking=True))
    V = pad_sequence(list(V.split(lengths)), batch_first=True)
    D_hat = model.psi_dm(V)

    x = torch.cat([V, D_hat], dim=2).transpose(1, 2)
    for block in model.psi_ma.branches[0]:
        x = F.max_pool1d(block.norm(block.conv(x)).relu(), 2)
    SE = model.psi_ma.mlp(x.transpose(1, 2))

    steps = torch.tensor(lengths) // 4 - 3
    mask = (torch.arange(SE.shape[1]) < steps.unsqueeze(1)).to(SE.device)
    M = model.psi_enc(inputs_embeds=SE, attention_mask=mask).last_hidden_state
    return D_hat, M, mask


def teacher_forced(
    model: MMSLT, tokenizer: Tokenizer, M: Tensor, mask: Tensor, clips: list[Clip]
) -> Tensor:
    SL, labels = tokenizer.teacher_forcing([clip.text for clip in clips])
    # Given the labels, the language model computes a loss too, which the recipe does not use.
    out = model.lm(encoder_outputs=(M,), attention_mask=mask, decoder_input_ids=SL, labels=labels)
    return F.cross_entropy(out.logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)


def train(
    stage: str,
    model: MMSLT,
    tokenizer: Tokenizer,
    clips: list[Clip],
    dev: list[Clip],
    epochs: int,
    out: Path,
) -> dict[str, float]:
    """The seconds that the last epoch's steps take, its dev pass, and its save."""
    device = model.log_tau.device
    size = model.config.image_size
    is_stage_1 = stage == "pretrain"
    freeze(model.psi_dec if is_stage_1 else model.psi_dm)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4)
    shared = {id(weight): weight for weight in model.psi_enc.parameters()}
    text_encoder = copy.deepcopy(model.psi_enc, shared).train()
    half = is_stage_1 and device.type == "cuda"
    scaler = torch.amp.GradScaler(device.type, enabled=half)

    def loss_of(frames: Tensor, lengths: list[int], batch: list[Clip]) -> Tensor:
        with torch.autocast(device.type, torch.float16, enabled=half):
            D_hat, M, mask = encode(model, frames, lengths)
            if not is_stage_1:
                return teacher_forced(model, tokenizer, M, mask, batch)
            texts = [clip.text for clip in batch]
            tokens = tokenizer.inner(texts, padding=True, return_tensors="pt").to(device)
            with torch.no_grad():
                L = text_encoder(**tokens).last_hidden_state
            loss = alignment_loss(M.mean(1), L.mean(1), model.log_tau.exp())
            return loss + 0.1 * F.mse_loss(D_hat, torch.zeros(D_hat.shape).to(device))

    for _ in range(epochs):
        started = time.perf_counter()
        model.train()
        for batch in batches(clips, 4 if is_stage_1 else 2, size, training=True):
            optimizer.zero_grad()
            loss = loss_of(*batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            loss.item()
        trained_at = time.perf_counter()

        model.eval()
        if is_stage_1:
            with torch.no_grad():
                for batch in batches(dev, 4, size, training=False):
                    loss_of(*batch).item()
        else:
            translate(model, tokenizer, dev, TOKENS, scored=True)
        validated_at = time.perf_counter()

        everything = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(everything, out / "checkpoint.pth")
        saved_at = time.perf_counter()
        (out / "checkpoint.pth").unlink()

    return {
        "seconds": trained_at - started,
        "dev_seconds": validated_at - trained_at,
        "save_seconds": saved_at - validated_at,
    }


def generate(
    model: MMSLT, tokenizer: Tokenizer, M: Any, mask: Tensor, tokens: int, beams: int = 8
) -> list[list[int]]:
    start, *forced = tokenizer.prefix
    model.lm.generation_config = GenerationConfig(
        decoder_start_token_id=start,
        forced_bos_token_id=forced[0] if forced else None,
        forced_eos_token_id=tokenizer.eos,
        eos_token_id=tokenizer.eos,
        pad_token_id=tokenizer.pad,
        use_cache=True,
    )
    search = {
        "num_beams": beams,
        "early_stopping": True,
        "length_penalty": 1.0,
        "max_new_tokens": tokens,
    }
    out = model.lm.generate(encoder_outputs=BaseModelOutput(M), attention_mask=mask, **search)
    rows = out.tolist()
    return [row[: row.index(tokenizer.eos, 1) + 1] for row in rows]


@torch.no_grad()
def translate(
    model: MMSLT, tokenizer: Tokenizer, clips: list[Clip], tokens: int, scored: bool
) -> list[list[int]]:
    """Two clips a batch, with LoRA unmerged. Evaluation also runs a teacher-forced pass."""
    found = []
    workers = None if scored else 0
    for frames, lengths, batch in batches(clips, 2, model.config.image_size, False, workers):
        _, M, mask = encode(model.eval(), frames, lengths)
        if scored:
            teacher_forced(model, tokenizer, M, mask, batch).item()
        found += generate(model, tokenizer, M, mask, tokens)
    return found


def describe(
    processor: Any, model: Any, prompt: str, clips: list[Clip], tokens: int = 256
) -> list[str]:
    """One clip at a time, 8 frames a call."""
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    texts = []
    for clip in clips:
        frames = list(decode(clip.path))
        for t in range(0, len(frames), 8):
            images = [[image] for image in frames[t : t + 8]]
            inputs = processor(text=[text] * len(images), images=images, return_tensors="pt")
            inputs = inputs.to(model.device, model.dtype)
            found = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)
            replies = found[:, inputs.input_ids.shape[1] :]
            texts += processor.batch_decode(replies, skip_special_tokens=True)
    return [text.strip() for text in texts]
