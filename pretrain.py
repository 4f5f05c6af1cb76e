"""Stage 1, multimodal-language pre-training: Algorithm F.1 and Eqs. (2), (5) and (6).

    torchrun --nproc_per_node 4 pretrain.py     the paper's run
    python pretrain.py --data DIR --lang en     your own data, on one GPU or a CPU

Run the same command again to resume. The shape letters are defined in model.py.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch
from model import MMSLT, average, freeze
from support import ranks
from support.cli import Argv, UserError, command, parse
from support.language import Tokenizer
from support.optimizer import adamw
from support.run import Run
from support.settings import RunOptions


@dataclass
class Options(RunOptions):
    epochs: Annotated[int, "passes over the training clips"] = 80
    batch_size: Annotated[int, "B of Eq. (5), over all ranks together"] = 16
    lr: Annotated[float, "the learning rate that the cosine starts from"] = 1e-4
    weight_decay: Annotated[float, "of AdamW"] = 0.2
    lam: Annotated[float, "λ of Eq. (6) (Fig. C.1)"] = 0.1
    align: Annotated[Literal["encoder", "adapter", "none"], "align M, SE (Table C.5) or nothing (Table 3)"] = "encoder"
    dm_loss: Annotated[Literal["l2", "kl"], "the mapper's loss (Table C.7)"] = "l2"


def description_loss(D_hat: Tensor, D: Tensor, lengths: list[int], kind: str = "l2") -> Tensor:
    """Eq. (2) for each clip, (B,): the mean over its frames of ‖D̂ - D‖². L_DM is the mean of these."""
    if kind == "kl":  # Table C.7: KL(softmax D ‖ softmax D̂), times C̄ to be on the scale of a sum over C̄ squares
        distance = D.shape[1] * (D.softmax(1) * (D.log_softmax(1) - D_hat.float().log_softmax(1))).sum(1)
    else:
        distance = (D_hat.float() - D).square().sum(1)  # (N,)
    return torch.stack([clip.mean() for clip in distance.split(lengths)])


def similarity(M_tilde: Tensor, L_tilde: Tensor) -> Tensor:
    """sim(M̃_j, L̃_k), the cosine, for each clip j and sentence k: (B, B)."""
    return F.normalize(M_tilde, dim=1) @ F.normalize(L_tilde, dim=1).T


def alignment_loss(M_tilde: Tensor, L_tilde: Tensor, tau: Tensor) -> Tensor:
    """Eq. (5): each clip must pick its sentence from the batch, and each sentence its clip. M̃ and L̃ are (B, C')."""
    logits = similarity(M_tilde, L_tilde) / tau
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def mmlp_loss(M_tilde: Tensor, L_tilde: Tensor, errors: Tensor, model: MMSLT, args: Options) -> tuple[Tensor, dict]:
    """Eq. (6) and its two terms, from the M̃, L̃ and Eq. (2) of every clip in the batch."""
    tau = model.log_tau.exp().clamp(min=0.01)
    loss_align = alignment_loss(M_tilde, L_tilde, tau) if args.align != "none" else M_tilde.new_zeros(())  # Eq. (5)
    loss_dm = errors.mean()  # Eq. (2)
    # Eq. (2) sums over C̄ = 768 dimensions. The authors' code averages over them, and λ = 0.1 is tuned to that.
    loss = loss_align + args.lam * loss_dm / args.description_width  # Eq. (6)
    return loss, {"loss_align": loss_align, "loss_dm": loss_dm}


def forward(net: nn.Module, model: MMSLT, tokenizer: Tokenizer, batch: Batch, args: Options) -> list[Tensor]:
    """F.1 lines 6-8. Returns each clip's M̃, L̃ and Eq. (2). `net` is `model`, inside DDP under torchrun."""
    SL = [tokenizer.encode(text) for text in batch.texts]
    # fmt: off
    out = net(batch.frames, batch.lengths, batch.D)         #          lines 6-8: V, D̂, SE, M; describe.py made D
    aligned = out.SE if args.align == "adapter" else out.M  # (B, T', C')
    M_tilde = average(aligned, out.mask)                    # (B, C')  line 8
    L_tilde = model.psi_te(SL)                              # (B, C')  line 8
    # fmt: on
    if model.psi_dm is None or batch.D is None:  # an ablation without the mapper has no Eq. (2)
        return [M_tilde, L_tilde, M_tilde.new_zeros(len(M_tilde))]
    return [M_tilde, L_tilde, description_loss(out.D_hat, batch.D, batch.lengths, args.dm_loss)]


def pretrain(run: Run, args: Options) -> None:
    """Algorithm F.1. Its input, line 1, is `run.train`."""
    model, tokenizer = run.network()  # F.1 lines 2-3
    freeze(model.psi_dec)  # it has no part in this stage
    if args.align != "encoder":  # in an ablation, freeze what no loss reaches, or DDP waits for its gradient
        freeze(model.psi_enc)
    if args.align == "none":
        freeze(model.psi_ma, model.log_tau)
    net = run.start(adamw(model, args.lr, args.weight_decay))

    # fmt: off
    for epoch in run.epochs():                                              # F.1 line 4
        for batch in run.batches(epoch):                                    # F.1 line 5
            with run.autocast():
                mine = forward(net, model, tokenizer, batch, args)          # F.1 lines 6-8, on this rank's clips
            M_tilde, L_tilde, errors = (ranks.gather(x) for x in mine)      # all B clips, from every rank
            loss, terms = mmlp_loss(M_tilde, L_tilde, errors, model, args)  # Eqs. (2), (5), (6)
            # One backward pass and one AdamW step do both lines, because L_DM depends on ψ_vis and ψ_dm alone.
            run.update(loss, log=terms)                                     # F.1 lines 9-10
        with run.evaluating():
            on_dev = dev_loss(run, model, tokenizer, args)
        run.end_epoch(dev_loss=on_dev)                                      # F.1 line 13: keeps the best epoch
    # fmt: on


def dev_loss(run: Run, model: MMSLT, tokenizer: Tokenizer, args: Options) -> float:
    """Eq. (6) on the dev split, in batches of B that are the same for any number of ranks."""
    mine: list[tuple] = []  # a clip's M̃, L̃ and Eq. (2)
    for batch in run.loader.batches(ranks.share(run.dev), args.batch_size // ranks.SIZE):
        with run.autocast():
            M_tilde, L_tilde, errors = forward(model, model, tokenizer, batch, args)
        mine += zip(M_tilde.tolist(), L_tilde.tolist(), errors.tolist(), strict=True)
    clips, total = ranks.collect(mine), 0.0
    for start in range(0, len(clips), args.batch_size):
        columns = zip(*clips[start : start + args.batch_size], strict=True)
        M_tilde, L_tilde, errors = (torch.tensor(column, device=run.device) for column in columns)
        total += len(M_tilde) * mmlp_loss(M_tilde, L_tilde, errors, model, args)[0].item()
        if start == 0:
            run.similarity = similarity(M_tilde, L_tilde).tolist()  # for the report
    return total / len(clips)


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    if args.align != "none" and args.batch_size == 1:
        raise UserError("with --batch-size 1 a clip has no other to be told from, so Eq. (5) is always zero.")
    if args.align == "none" and not (args.descriptions and args.mapper):
        raise UserError("without alignment and mapper stage 1 has no loss; use finetune.py --from-scratch.")
    with Run("pretrain", args, metric="dev_loss") as run:
        pretrain(run, args)


if __name__ == "__main__":
    main()
