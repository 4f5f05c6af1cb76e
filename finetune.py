"""Stage 2, sign language translation: Algorithm F.2 and Eq. (7).

    torchrun --nproc_per_node 4 finetune.py     the paper's run
    python finetune.py --out DIR                after pretrain.py --out DIR, whose settings it takes over

Run the same command again to resume. The shape letters are defined in model.py.
"""

from dataclasses import dataclass
from typing import Annotated

import torch.nn.functional as F
from torch import Tensor

from evaluate import score
from model import freeze
from support import ranks
from support.cli import Argv, UserError, command, parse
from support.language import IGNORE
from support.optimizer import adamw
from support.run import Run
from support.settings import RunOptions, stage_one
from translate import Translator


@dataclass
class Options(RunOptions):
    epochs: Annotated[int, "passes over the training clips"] = 200
    batch_size: Annotated[int, "clips in a step, over all ranks together"] = 8
    lr: Annotated[float, "the learning rate that the cosine starts from"] = 1e-4
    weight_decay: Annotated[float, "of AdamW"] = 1e-3
    label_smoothing: Annotated[float, "the share of Eq. (7)'s target that is spread over the vocabulary"] = 0.2
    max_new_tokens: Annotated[int, "the longest translation of a dev clip"] = 150
    checkpoint: Annotated[str | None, "stage 1's checkpoint (default: OUT/pretrain/best.safetensors)"] = None
    from_scratch: Annotated[bool, "do without stage 1 (Table 3, rows 1 and 2)"] = False
    freeze_visual: Annotated[bool, "do not train ψ_vis (Table C.6)"] = False
    small_vocab: Annotated[bool, "let ψ_dec write only the training text's tokens: faster, but another loss"] = False


def translation_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Eq. (7), label-smoothed, as a mean over the global batch's tokens. logits: (B, U, vocabulary)."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), label_smoothing=smoothing, reduction="sum")
    # Ranks hold unequal numbers of tokens and DDP averages over ranks, so each divides by the average number.
    return total / ranks.mean((labels != IGNORE).sum())


def finetune(run: Run, args: Options) -> None:
    """Algorithm F.2. Its input is `run.train`."""
    model, tokenizer = run.network()  # F.2 line 1: stage 1's weights, and ψ_dec as pre-trained
    freeze(model.psi_dm, model.log_tau)  # F.2 line 2; τ belongs to stage 1
    if args.freeze_visual:
        freeze(model.psi_vis)
    if args.small_vocab:
        model.vocab = tokenizer.vocabulary(run.train).to(run.device)
    net = run.start(adamw(model, args.lr, args.weight_decay))

    # fmt: off
    for epoch in run.epochs():                                                  # F.2 line 3
        for batch in run.batches(epoch):                                        # F.2 line 4
            SL, labels = tokenizer.teacher_forcing(batch.texts, model.vocab, run.device)
            with run.autocast():
                out = net(batch.frames, batch.lengths, batch.D, SL)             # F.2 lines 5-8
            loss = translation_loss(out.logits, labels, args.label_smoothing)   # Eq. (7)
            run.update(loss)                                                    # F.2 line 9: backward, then AdamW
        with run.evaluating():
            translations = Translator(model, tokenizer, args.max_new_tokens).split(run.dev, run.loader)
        scores = score([t.text for t in translations], [clip.text for clip in run.dev], tokenizer.lang)
        run.end_epoch(dev_bleu4=scores["bleu4"], dev_rouge_l=scores["rouge_l"])  # F.2 line 12: keeps the best epoch
    # fmt: on


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    if args.label_smoothing >= 1:
        raise UserError("--label-smoothing must be less than 1.")
    if args.from_scratch and args.descriptions and args.mapper:
        raise UserError("only stage 1 trains the mapper, so --from-scratch needs --no-mapper or --no-descriptions.")
    parent = None if args.from_scratch else stage_one(args, args.checkpoint)
    with Run("finetune", args, metric="dev_bleu4", parent=parent) as run:
        finetune(run, args)


if __name__ == "__main__":
    main()
