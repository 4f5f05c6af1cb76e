"""The language models of Table C.2 and a few more, and how each marks a sentence.

mBART-50, M2M-100, NLLB    </s> lang words </s>
mBART-25                   lang words </s> lang
BART                       </s> <s> words </s>
T5, mT5, ByT5              <pad> words </s>
decoder-only, in a fork    </s> words </s>
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from model import LanguageModel
from support import hub, ranks
from support.errors import UserError
from support.origin import Origin
from support.reading.clips import Entry

FAMILIES = ("mbart", "m2m_100", "bart", "t5", "mt5", "umt5")  # NLLB is an m2m_100, and ByT5 a t5
NLLB_CODES = {"de": "deu_Latn", "zh": "zho_Hans", "en": "eng_Latn"}  # --lang takes its others too
ANY_LANGUAGE = "take an --lm that needs no code, such as google/mt5-base"
IGNORE = -100  # the label that F.cross_entropy skips


def load_config(name: str) -> PreTrainedConfig:
    config = hub.load(AutoConfig, name)
    if LanguageModel is not AutoModelForSeq2SeqLM:  # a fork
        if config.is_encoder_decoder:
            raise UserError(f"{name} is an encoder-decoder; this fork takes a decoder-only --lm.")
    elif config.model_type not in FAMILIES:
        advice = "--lm takes an encoder-decoder: mBART, M2M-100, NLLB, BART or a T5"
        advice += ", and docs/forking.md has a patch for a decoder-only one"
        raise UserError(f"{name} is a {config.model_type} model; {advice}.")
    return config


def load_lm(name: str, bf16: bool = False) -> PreTrainedModel:
    """A pre-trained language model, with its Origin in the attribute `origin`."""
    config = load_config(name)

    # As in mBART, every layer trains in every step.
    config.encoder_layerdrop = 0.0
    config.decoder_layerdrop = 0.0
    config.use_cache = False  # only beam search needs one, and it asks
    if not hasattr(config, "max_position_embeddings"):  # T5 has no limit of its own
        config.max_position_embeddings = 1024

    dtype = torch.bfloat16 if bf16 else torch.float32
    lm = hub.load_model(LanguageModel, name, dtype, config=config)
    lm.origin = Origin.of(lm)
    return lm


class Tokenizer:
    """The language model's tokenizer, `inner`, set to one language."""

    def __init__(self, name: str, lang: str) -> None:
        self.inner = hub.load(AutoTokenizer, name)
        self.eos: int = self.inner.eos_token_id
        self.pad: int = self.inner.pad_token_id
        self.writes_bytes = "ByT5" in type(self.inner).__name__

        # A decoder-only model's tokenizer marks no sentence's end, and may have no padding.
        self.is_decoder_only = LanguageModel is not AutoModelForSeq2SeqLM
        if self.is_decoder_only:
            self.pad = self.eos
        elif hasattr(self.inner, "src_lang"):
            self.inner.src_lang = self.find_code(name, lang)
        elif self.inner.bos_token and not lang.lower().startswith("en"):  # BART
            cause = f"the tokenizer of {name} has no language {lang!r}"
            raise UserError(f"{cause}; it is for English alone, so {ANY_LANGUAGE}.")

        self.prefix = self.find_prefix()
        # With --small-vocab, the sorted ids of the tokens that ψ_dec has logits for.
        self.vocab: Tensor | None = None

    def find_code(self, name: str, lang: str) -> str:
        """The tokenizer's own code for a language, such as de_DE for de."""
        wanted = lang.lower().replace("-", "_")
        codes = getattr(self.inner, "lang_code_to_id", None) or self.inner.all_special_tokens
        for code in codes:
            language = code.lower().partition("_")[0]
            if wanted in (code.lower(), language) or code == NLLB_CODES.get(wanted):
                return code
        known = ", ".join(list(codes)[:60])
        cause = f"the tokenizer of {name} has no language {wanted!r}"
        raise UserError(f"{cause}; {ANY_LANGUAGE}, or give a related language's code: {known}.")

    def find_prefix(self) -> list[int]:
        """What the decoder is given before it chooses a word. See the table at the top."""
        marks = self.encode("")
        if len(marks) == 1:  # T5, and decoder-only: </s>
            return [self.pad]
        if marks[-1] != self.eos:  # mBART-25: </s> lang
            return [marks[-1]]
        return [self.eos, marks[0]]  # the others: lang </s>, or <s> </s>

    def fingerprint(self) -> int:
        """A checksum of what some ids stand for. The first few are marks, which may be renamed."""
        ids = range(10, min(1000, self.inner.vocab_size))
        return zlib.crc32(repr(self.inner.convert_ids_to_tokens(list(ids))).encode())

    def encode(self, text: str) -> list[int]:
        if self.is_decoder_only:
            return [*self.inner(text, add_special_tokens=False).input_ids, self.eos]
        return self.inner(text).input_ids

    def decode(self, ids: Sequence[int]) -> str:
        # M2M-100 does not count its languages among the special tokens.
        ids = [token for token in ids if token not in self.prefix]
        text = self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

    def tokens_in(self, entries: Sequence[Entry]) -> Tensor:
        """The sorted ids of the tokens that these sentences use."""
        tokens = set()
        for entry in entries:
            tokens.update(self.encode(entry.text))
        return torch.tensor(sorted(tokens))

    def encode_batch(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Token ids on the device, and a mask that is False on padding. Both are (B, U)."""
        sentences = [torch.tensor(self.encode(text)) for text in texts]
        tokens = pad_sequence(sentences, batch_first=True, padding_value=self.pad)
        real = [torch.ones(len(sentence), dtype=torch.bool) for sentence in sentences]
        mask = pad_sequence(real, batch_first=True)

        device = ranks.device()
        return tokens.to(device, non_blocking=True), mask.to(device, non_blocking=True)

    def teacher_forcing(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """The decoder's inputs, and for each the index of the logit that should follow it.

        Both are (B, U). The labels are IGNORE on padding.
        """
        tokens, mask = self.encode_batch(texts)
        start = tokens.new_full((len(texts), 1), self.prefix[0])
        inputs = torch.cat([start, tokens[:, :-1]], dim=1)

        labels = tokens
        if self.vocab is not None:
            labels = torch.searchsorted(self.vocab, tokens)
        return inputs.where(mask, self.pad), labels.where(mask, IGNORE)
