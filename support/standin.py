"""Make a small stand-in for mBART-50 from a data set's sentences, to try the method on a laptop.

    python -m support.standin --data DIR --lang en --out runs/mine
    python pretrain.py --lm runs/mine/lm ...

It is a real mBART of 2 + 2 layers, trained to restore shuffled sentences. It knows the training
sentences, and no more.
"""

import math
import random
import shutil
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MBart50Tokenizer, MBartConfig, MBartForConditionalGeneration

from support import cli, files
from support.console import progress, say
from support.errors import UserError
from support.language import Tokenizer
from support.options import DataOptions, require_not_negative, require_positive
from support.reading.clips import Entry
from support.reading.corpus import Corpus
from support.reading.limits import check_sentences
from support.scoring.text import UNSPACED

MAX_WORDS = 8000  # in its vocabulary
BATCH_SIZE = 32
WARM_UP_STEPS = 30


@dataclass(frozen=True)
class Options(DataOptions):
    steps: int = 600
    """Training steps, of 32 sentences each."""
    seed: int = 0
    """Decides the weights."""

    def check(self) -> None:
        super().check()
        require_positive(self, "steps")
        require_not_negative(self, "seed")


def word_tokenizer(sentences: list[str]) -> MBart50Tokenizer:
    """mBART-50's tokenizer and language codes, over the commonest words and every character."""
    words = " ".join(sentences).split()
    # In a script without spaces such a "word" is a whole sentence, so there characters must do.
    real_words = [word for word in words if len(word) < 30 and not UNSPACED.search(word)]
    word_counts = Counter(f"▁{word}" for word in real_words)  # ▁ starts a word
    counts = dict(word_counts.most_common(MAX_WORDS))
    for character in sorted({"▁", *"".join(words)}):
        counts[character] = 1

    # As in a SentencePiece file: three special tokens, then each piece with its log-probability.
    vocab = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0)]
    total = sum(counts.values())
    for piece, count in counts.items():
        vocab.append((piece, math.log(count / total)))
    return MBart50Tokenizer(vocab=vocab)


def train(tokenizer: Tokenizer, sentences: list[str], steps: int) -> MBartForConditionalGeneration:
    config = MBartConfig(
        vocab_size=len(tokenizer.inner),
        d_model=128,
        scale_embedding=True,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=256,
        decoder_ffn_dim=256,
    )
    model = MBartForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # Smoothed as in stage 2, which would otherwise spend its steps on making this model less sure.
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.2)

    for step in progress(range(steps), "stand-in language model", unit="step"):
        texts = random.choices(sentences, k=BATCH_SIZE)
        shuffled = []
        for text in texts:
            ids = torch.tensor(tokenizer.encode(text))
            shuffled.append(ids[torch.randperm(len(ids))])
        source = pad_sequence(shuffled, batch_first=True, padding_value=tokenizer.pad)
        inputs, labels = tokenizer.teacher_forcing(texts)

        warm_up = min(1, (step + 1) / WARM_UP_STEPS)
        optimizer.param_groups[0]["lr"] = 1e-3 * warm_up * (1 + math.cos(math.pi * step / steps))

        # So small a model trains on the CPU, even beside a GPU.
        out = model(source, attention_mask=source != tokenizer.pad, decoder_input_ids=inputs.cpu())
        criterion(out.logits.flatten(0, 1), labels.flatten().cpu()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def write_model(folder: Path, entries: list[Entry], lang: str, args: Options) -> None:
    sentences = [entry.text for entry in entries]
    word_tokenizer(sentences).save_pretrained(folder)
    tokenizer = Tokenizer(str(folder), lang)
    check_sentences(entries, tokenizer, MBartConfig().max_position_embeddings)

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    train(tokenizer, sentences, args.steps).save_pretrained(folder)


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    corpus = Corpus(args)
    lang = corpus.lang
    entries = [entry for entry in corpus.entries("train") if entry.text]
    if not entries:
        raise UserError(f"the train split of {args.data} has no sentences.")

    # The folder says what it was made from, so that the same command can be run again.
    checksum = zlib.crc32(repr([entry.text for entry in entries]).encode())
    recipe = f"{lang}, {args.steps} steps, seed {args.seed}, sentences {checksum}\n"
    folder = Path(args.out, "lm")
    recipe_file = folder / "recipe.txt"

    with files.lock(Path(args.out)):
        if not folder.exists():
            partial = Path(args.out, ".lm.partial")
            shutil.rmtree(partial, ignore_errors=True)
            write_model(partial, entries, lang, args)
            files.write(partial / recipe_file.name, recipe)
            partial.rename(folder)
        elif not recipe_file.exists() or files.read_text(recipe_file) != recipe:
            raise UserError(f"{folder} holds another language model; choose another --out.")
    say(f"The stand-in language model is in {folder}.")


if __name__ == "__main__":
    main()
