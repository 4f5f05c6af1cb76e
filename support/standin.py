"""Make a small stand-in for mBART-50 from a data set's training sentences, to try the method on a laptop.

    python -m support.standin --data DIR --lang en --out runs/mine      then: pretrain.py --lm runs/mine/lm

It is a real mBART of 2 + 2 layers, trained to restore shuffled sentences. It knows those sentences and no more.
"""

import collections, dataclasses, math, random, shutil, zlib
from pathlib import Path
from typing import Annotated, Any
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import MBart50Tokenizer, MBartConfig, MBartForConditionalGeneration
from support import datasets, files
from support.cli import UserError, command, progress, say
from support.language import Tokenizer


@dataclasses.dataclass
class Options(datasets.DataOptions):
    steps: Annotated[int, "training steps, of 32 sentences each", "> 0"] = 600
    seed: Annotated[int, "decides the weights", ">= 0"] = 0


def word_tokenizer(sentences: list[str], most: int = 8000) -> Any:
    """mBART-50's tokenizer class and language codes, over the commonest words and every character."""
    words = collections.Counter(f"▁{word}" for sentence in sentences for word in sentence.split() if len(word) < 30)
    pieces = dict(words.most_common(most)) | dict.fromkeys(sorted({"▁", *"".join("".join(sentences).split())}), 1)
    total = sum(pieces.values())
    first = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0)]  # as in a SentencePiece file; the class rearranges them
    return MBart50Tokenizer(vocab=first + [(piece, math.log(count / total)) for piece, count in pieces.items()])


def train(tokenizer: Tokenizer, sentences: list[str], steps: int) -> Any:
    layers = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in layers.items()}
    config = MBartConfig(vocab_size=len(tokenizer.inner), d_model=128, scale_embedding=True, **sizes)
    model = MBartForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in progress(range(steps), "stand-in language model", unit="step"):
        batch = random.choices(sentences, k=32)
        shuffled = [torch.tensor(ids)[torch.randperm(len(ids))] for ids in map(tokenizer.encode, batch)]
        source = pad_sequence(shuffled, batch_first=True, padding_value=config.pad_token_id)
        SL, labels = tokenizer.teacher_forcing(batch, None, model.device)
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 30) * (1 + math.cos(math.pi * step / steps)) / 2
        logits = model(source, source != config.pad_token_id, decoder_input_ids=SL).logits
        # Smoothed as in stage 2, which would otherwise spend its few steps on making the frozen model less sure.
        F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@command
def main(args: Options) -> None:
    dataset, folder, partial = datasets.Dataset(args), Path(args.out, "lm"), Path(args.out, ".lm.partial")
    lang, clips = dataset.lang, [clip for clip in dataset.rows("train") if clip.text]
    if not (sentences := [clip.text for clip in clips]):
        raise UserError(f"the train split of {args.data} has no sentences.")
    recipe = f"{lang}, {args.steps} steps, seed {args.seed}, sentences {zlib.crc32(repr(sentences).encode())}\n"
    with files.lock(Path(args.out)):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            word_tokenizer(sentences).save_pretrained(partial)
            tokenizer = Tokenizer(str(partial), lang)
            tokenizer.check(clips, MBartConfig().max_position_embeddings)
            random.seed(args.seed)
            torch.manual_seed(args.seed)
            train(tokenizer, sentences, args.steps).save_pretrained(partial)
            files.write(partial / "recipe.txt", recipe)
            partial.rename(folder)
        elif not (folder / "recipe.txt").exists() or files.read_text(folder / "recipe.txt") != recipe:
            raise UserError(f"{folder} holds another language model; choose another --out.")
    say(f"The stand-in language model is in {folder}.")


if __name__ == "__main__":
    main()
