"""The language models of Table C.2 and a few more, and how each marks the language of a sentence.

mBART-50, M2M-100, NLLB    </s> lang words </s>
mBART-25                   lang words </s> lang
BART                       </s> <s> words </s>
T5, mT5, ByT5              <pad> words </s>
"""

import zlib
from collections.abc import Sequence
from typing import Any
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from model import MMSLT
from support import hub
from support.cli import UserError
from support.video import Clip

FAMILIES = ("mbart", "m2m_100", "bart", "t5", "mt5", "umt5")  # NLLB is an m2m_100, and ByT5 a t5
NLLB = {"de": "deu_Latn", "zh": "zho_Hans", "en": "eng_Latn"}  # for other languages, --lang takes NLLB's own code
MAX_UNKNOWN = 0.05  # the share of <unk> in the training sentences
MAX_FRAMES = 500  # of a clip in training; the longest in PHOENIX14T has 475
IGNORE = -100  # the label that F.cross_entropy skips


def load_lm(name: str) -> Any:
    config = hub.load(AutoConfig, name)
    if config.model_type not in FAMILIES:
        raise UserError(f"{name} is a {config.model_type} model; --lm takes mBART, M2M-100, NLLB, BART or a T5.")
    config.encoder_layerdrop = config.decoder_layerdrop = 0.0  # as in mBART, every layer trains in every step
    config.max_position_embeddings = getattr(config, "max_position_embeddings", 1024)  # T5 has no limit of its own
    lm = hub.load_model(AutoModelForSeq2SeqLM, name, config=config)
    # A checksum of a few values from each matrix, by which a checkpoint knows its language model.
    samples = {weight.detach()[-1, :16].numpy().tobytes() for weight in lm.parameters() if weight.dim() == 2}
    lm.config.fingerprint = zlib.crc32(b"".join(sorted(samples)))
    return lm


def too_long(clip: Clip, model: MMSLT) -> str:
    """Why a clip cannot be translated whole, if it cannot: each of the T' = ⌈T/4⌉ + 1 steps needs a position."""
    T, most = len(clip.at_rate(model.config.frame_rate)), 4 * (model.lm.config.max_position_embeddings - 1)
    return f"{clip.path} has {T} frames, and the limit is {most}; cut it into sentences." if most < T else ""


class Tokenizer:
    def __init__(self, name: str, lang: str) -> None:
        self.inner = hub.load(AutoTokenizer, name)
        self.eos: int = self.inner.eos_token_id
        if hasattr(self.inner, "src_lang"):
            self.inner.src_lang = self.find_code(name, lang.lower().replace("-", "_"))
        elif self.inner.bos_token and lang.lower()[:2] != "en":
            raise UserError(f"the tokenizer of {name} has no language {lang!r}; it is for English alone.")
        empty = self.encode("")
        # What the decoder is given before it chooses a word.
        self.prefix: list[int] = [self.eos, empty[0]] if empty[-1] == self.eos else [empty[-1]]
        self.prefix = self.prefix if len(empty) > 1 else [self.inner.pad_token_id]

    def find_code(self, name: str, lang: str) -> str:
        codes = getattr(self.inner, "lang_code_to_id", None) or self.inner.all_special_tokens
        for code in codes:
            if lang in (code.lower(), code.lower().split("_")[0]) or code == NLLB.get(lang):
                return code
        raise UserError(f"the tokenizer of {name} has no language {lang!r}; it has {', '.join(list(codes)[:60])}.")

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.inner(text).input_ids)

    def decode(self, ids: Sequence[int]) -> str:
        ids = [i for i in ids if i not in self.prefix]  # M2M-100 does not count its languages as special tokens
        return " ".join(self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).split())

    def vocabulary(self, clips: Sequence[Clip]) -> Tensor:
        return torch.tensor(sorted({token for clip in clips for token in self.encode(clip.text)}))

    def teacher_forcing(self, texts: list[str], vocab: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """The decoder's inputs, and for each the label that follows it, as an index of the logits. Both are (B, U)."""
        U = max(map(len, sentences := [self.encode(text) for text in texts]))
        rows = torch.tensor([[self.prefix[0], *ids] + [IGNORE] * (U - len(ids)) for ids in sentences])
        labels = (rows := rows.to(device, non_blocking=True))[:, 1:].contiguous()
        inputs = rows[:, :-1].where(labels != IGNORE, self.inner.pad_token_id)
        return inputs, labels if vocab is None else torch.searchsorted(vocab, labels).where(labels != IGNORE, IGNORE)

    def check(self, clips: Sequence[Clip], limit: int) -> int:
        """Refuse sentences that the language model cannot learn to write. Returns the tokens in the longest."""
        sentences = self.inner([clip.text for clip in clips]).input_ids
        shares = [ids.count(self.inner.unk_token_id) / max(1, len(ids) - 2) for ids in sentences]
        if (share := sum(shares) / len(shares)) > MAX_UNKNOWN:
            worst = shares.index(max(shares))
            example = f"{clips[worst].text[:80]!r} becomes {self.inner.decode(sentences[worst])[:80]!r}"
            raise UserError(f"the tokenizer does not know {share:.0%} of the text ({example}); take another --lm.")
        for clip, ids in zip(clips, sentences, strict=True):
            if len(ids) > limit:
                raise UserError(f"{clip.where}: the sentence has {len(ids)} tokens, and the limit is {limit}.")
        return max(map(len, sentences))


def check_clips(train: list[Clip], dev: list[Clip], model: MMSLT, tokenizer: Tokenizer) -> tuple[int, int]:
    """Refuse now what would stop either stage later. Returns the largest T and U that a step can have."""
    for problem in filter(None, (too_long(clip, model) for clip in dev)):  # stage 2 translates the dev clips whole
        raise UserError(problem)
    T = min(MAX_FRAMES, max(len(clip.at_rate(model.config.frame_rate)) for clip in train))
    return T, tokenizer.check(train + dev, model.lm.config.max_position_embeddings)
