"""Stage 1, multimodal-language pre-training (MMLP): Algorithm F.1, and Eqs. (2), (5) and (6).

    torchrun --nproc_per_node 4 pretrain.py     the paper's run
    python pretrain.py --data DIR --lang en     your own data, on one GPU or a CPU

Start reading at `main`. The shape letters are defined in model.py. Under torchrun there is one
process, called a rank, for each GPU. Each rank runs this script on its share of every batch.

The same command resumes a run, so after you edit the code, give it a new --out.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler

from data import Batch, ClipDataset, frames_to_use, load_batches, shuffled_groups
from model import MMSLT, TextEncoder, average, freeze
from support import batchnorm, cli, ranks
from support.errors import UserError
from support.language import Tokenizer, load_lm
from support.options import require_not_negative, require_positive
from support.runs import diagnostics
from support.runs.diagnostics import DevScores, Features
from support.runs.options import RunOptions
from support.runs.preflight import check_clips
from support.runs.settings import settle_stage_1
from support.runs.state import open_state
from support.runs.training_data import open_training_data
from support.runs.warm_start import warm_start
from support.speed.planning import fit_to_device


@dataclass(frozen=True)
class Options(RunOptions):
    """Sec. A's settings. RunOptions adds the flags for the network, the data and the machine."""

    stage: ClassVar[str] = "pretrain"

    epochs: int = 80
    """Passes over the training clips."""
    batch_size: int = 16
    """B of Eq. (5), over all ranks together."""
    lr: float = 1e-4
    """The learning rate that the cosine starts from."""
    weight_decay: float = 0.2
    """AdamW's weight decay."""
    contrast: int | None = None
    """Compute Eq. (5) within groups of so many clips. The authors' code has 4, the paper all B."""
    lam: float = 0.1
    """λ of Eq. (6) (Fig. C.1)."""
    align: Literal["encoder", "adapter", "none"] = "encoder"
    """What Eq. (5) aligns with the sentence: M, or SE (Table C.5), or nothing (Table 3)."""
    dm_loss: Literal["l2", "kl"] = "l2"
    """The mapper's loss (Table C.7)."""
    start_at_mean: bool = False
    """Let ψ_dm start by predicting the mean D, which the paper does not."""

    def check(self) -> None:
        super().check()
        require_positive(self, "epochs", "batch_size", "lr")
        require_not_negative(self, "weight_decay", "lam")
        if self.align != "none" and self.batch_size == 1:
            raise UserError("with --batch-size 1 there is no contrast, so Eq. (5) is always zero.")
        if self.contrast is not None and (self.contrast < 2 or self.batch_size % self.contrast):
            raise UserError("--contrast must be at least 2, and divide --batch-size.")
        has_loss_dm = self.descriptions and self.mapper and self.lam > 0
        if self.align == "none" and not has_loss_dm:
            raise UserError("that leaves stage 1 without a loss; use finetune.py --from-scratch.")


def description_loss(D_hat: Tensor, D: Tensor, lengths: list[int], kind: str = "l2") -> Tensor:
    """Eq. (2), L_DM: ‖D̂ - D‖², averaged over each clip's frames, and then over the clips."""
    D_hat = D_hat.float()  # (N, C̄), as D is. Autocast may have made it 16-bit.
    distances = (D_hat - D).square().sum(dim=1)  # (N,)
    if kind == "kl":  # Table C.7
        distances = kl_distances(D_hat, D)
    clip_means = [clip.mean() for clip in distances.split(lengths)]
    return torch.stack(clip_means).mean()


def kl_distances(D_hat: Tensor, D: Tensor) -> Tensor:
    """Table C.7: for each frame, C̄ times KL(softmax D ‖ softmax D̂)."""
    log_p = D.log_softmax(dim=1)
    log_q = D_hat.log_softmax(dim=1)
    divergences = (log_p.exp() * (log_p - log_q)).sum(dim=1)
    return D.shape[1] * divergences  # times C̄, to be on the scale of a sum of C̄ squares


def similarity(M_tilde: Tensor, L_tilde: Tensor) -> Tensor:
    """sim(M̃_j, L̃_k), the cosine, for each clip j and sentence k. Two (B, C') -> (B, B)."""
    # In float32, because 1/τ would magnify the rounding of 16-bit numbers.
    with torch.autocast(M_tilde.device.type, enabled=False):
        return F.normalize(M_tilde, dim=1) @ F.normalize(L_tilde, dim=1).T


def alignment_loss(M_tilde: Tensor, L_tilde: Tensor, tau: Tensor) -> Tensor:
    """Eq. (5), L_ALIGN: each clip must pick its sentence from the batch, and the reverse."""
    logits = similarity(M_tilde, L_tilde) / tau  # (B, B)
    own = torch.arange(len(logits), device=logits.device)  # clip j belongs with sentence j
    clip_to_sentence = F.cross_entropy(logits, own)
    sentence_to_clip = F.cross_entropy(logits.T, own)
    return (clip_to_sentence + sentence_to_clip) / 2


def alignment_loss_in_groups(M_tilde: Tensor, L_tilde: Tensor, tau: Tensor, size: int) -> Tensor:
    """--contrast: in the authors' code, a clip is contrasted only with those on its own GPU."""
    total = M_tilde.new_zeros(())
    for M_group, L_group in zip(M_tilde.split(size), L_tilde.split(size), strict=True):
        total = total + len(M_group) * alignment_loss(M_group, L_group, tau)
    return total / len(M_tilde)


class MMLP(nn.Module):
    """A batch in, its losses out. It is a module because DDP tracks only a `forward`."""

    def __init__(
        self, model: MMSLT, psi_te: TextEncoder, tokenizer: Tokenizer, args: Options
    ) -> None:
        super().__init__()
        self.model = model
        self.psi_te = psi_te
        self.tokenizer = tokenizer
        self.args = args

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Features]:
        """All the losses are logged, and "loss" is minimised. The features are for `validate`."""
        # F.1 lines 6-8: V, D̂ and M come from the model, and D comes with the batch.
        out = self.model(**batch.inputs)
        M_tilde = average(out.M, out.mask)  # (B, C')
        if self.args.align == "adapter":  # Table C.5
            M_tilde = average(out.SE, out.mask)

        # F.1 line 8: L̃ = ψ_te(SL). SL's tokens include mBART's marks for the language and the end.
        SL, SL_mask = self.tokenizer.encode_batch(batch.texts)  # both (B, U)
        L_tilde = average(self.psi_te(SL, SL_mask), SL_mask)  # (B, C')

        # Eq. (5) contrasts all B clips, and in training a rank holds only its share of them.
        # So every rank gathers them all, and computes the same loss. The backward pass of this
        # all_gather adds up the ranks' equal gradients, and DDP divides by their number again.
        if self.training:
            M_tilde = ranks.all_gather(M_tilde)
            L_tilde = ranks.all_gather(L_tilde)

        loss_align = M_tilde.new_zeros(())
        if self.args.align != "none":  # Table 3, row 3, does without it
            tau = self.model.log_tau.exp().clamp(min=0.01)  # the floor keeps the logits in range
            if self.args.contrast is None:
                loss_align = alignment_loss(M_tilde, L_tilde, tau)  # Eq. (5)
            else:  # not in the paper
                loss_align = alignment_loss_in_groups(M_tilde, L_tilde, tau, self.args.contrast)

        loss_dm = M_tilde.new_zeros(())
        if out.D_hat is not None and batch.D is not None:  # Table 3, row 4, does without it
            kind = self.args.dm_loss
            loss_dm = description_loss(out.D_hat, batch.D, batch.lengths, kind)  # Eq. (2)

        # Eq. (2) sums over C̄ = 768 dimensions. The authors' code averages over them, and λ = 0.1
        # was tuned on that scale. So L_DM is divided by C̄ here, which Eq. (6) does not show.
        C_bar = self.model.config.description_width
        loss = loss_align + self.args.lam * loss_dm / C_bar  # Eq. (6)

        # loss_dm is logged before the division.
        losses = {"loss": loss, "loss_align": loss_align, "loss_dm": loss_dm}
        return losses, Features(M_tilde, L_tilde, out.D_hat)


def decay_groups(net: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """AdamW's two groups. As in the authors' code, biases, norms and τ do not decay."""
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    matrices = [weight for weight in trained if weight.dim() >= 2]
    others = [weight for weight in trained if weight.dim() < 2]
    return [
        {"params": matrices, "weight_decay": weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]


def cosine(step: int, steps: int, first: float, last: float = 1e-8) -> float:
    """Sec. A's learning rate: half a cosine wave, from `first` down to `last`."""
    remaining = (1 + math.cos(math.pi * step / steps)) / 2  # from 1 to 0
    return last + remaining * (first - last)


@cli.command
def main(argv: list[str]) -> None:
    """Algorithm F.1."""
    # Parse the flags. `parent` is a checkpoint to start from, and in the paper's run it is None.
    args, parent = settle_stage_1(Options, argv, __doc__)
    device = ranks.start()

    # F.1 line 1: the clips SV, the features of their descriptions d, and the sentences SL.
    data = open_training_data(args, parent, with_descriptions=args.descriptions)
    train_set = ClipDataset(
        data.train, data.config, data.descriptions, augment_seed=args.seed, thin=True
    )
    dev_set = ClipDataset(data.dev, data.config, data.descriptions, thin=True)

    # F.1 lines 2-3. ψ_de is not here, because describe.py has done its work.
    torch.manual_seed(args.seed)
    tokenizer = Tokenizer(args.lm, data.lang)
    lm = load_lm(args.lm, args.lm_bf16)
    psi_te = TextEncoder(lm)
    model = MMSLT(data.config, lm)
    freeze(model.psi_dec)  # even its LoRA, because it has no part in this stage
    warm_start(model, args, data, parent, args.start_at_mean)  # does nothing in the paper's run
    if data.extractor is not None:  # not in the paper: the clips are features of a frozen ψ_vis
        data.extractor.load_into(model)
    mmlp = MMLP(model, psi_te, tokenizer, args).to(device)

    # Refuse now any sentence or dev clip that is too long for the language model.
    longest = check_clips(data, model, tokenizer, frames_to_use)

    # A batch's activations take 37 GB. If they do not fit, the ResNet now runs on chunks of the
    # frames, and recomputes activations in the backward pass. Its BatchNorm then uses each chunk's
    # statistics, so results change slightly. On a CPU, ψ_enc is also made to skip the padding.
    fit_to_device(model, args, longest, also_on_device=psi_te)
    batchnorm.synchronise(model)  # SyncBatchNorm, if there are several GPUs

    # Sec. A's optimiser. Its eps is from the authors' code.
    optimizer = torch.optim.AdamW(
        decay_groups(mmlp, args.weight_decay), lr=args.lr, betas=(0.9, 0.98), eps=1e-9, fused=True
    )
    steps = args.epochs * (len(train_set) // args.batch_size)

    # Mixed precision. Only fp16 needs its loss scaled, and otherwise the scaler does nothing.
    dtype = args.dtype
    autocast = torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    # `state` logs and saves. If the run was stopped earlier, it restores all that it is given.
    with open_state(args, model, data, parent, optimizer=optimizer, scaler=scaler) as state:
        net: nn.Module = mmlp
        if ranks.SIZE > 1:
            net = DistributedDataParallel(mmlp, find_unused_parameters=True)

        for epoch in range(state.epoch, args.epochs):  # F.1 line 4
            net.train()
            train_set.epoch = epoch
            groups = shuffled_groups(len(train_set), args.batch_size, args.seed, epoch, state.step)

            for batch in load_batches(train_set, groups, args.workers):  # F.1 line 5
                state.start_step()
                torch.manual_seed(ranks.step_seed(args.seed, state.step))  # for dropout
                for group in optimizer.param_groups:
                    group["lr"] = cosine(state.step, steps, args.lr)

                with autocast:
                    losses, _ = net(batch)  # F.1 lines 6-8, and Eq. (6)

                # F.1 lines 9-10. One step does both, because L_DM reaches only ψ_vis and ψ_dm.
                scaler.scale(losses["loss"]).backward()  # DDP averages the ranks' gradients
                scaler.step(optimizer)
                scaler.update()

                state.end_step(losses)  # adds 1 to state.step
                optimizer.zero_grad()

            # F.1 line 13. Like the authors' code, we keep the epoch with the lowest dev loss.
            with autocast:
                dev = validate(mmlp, dev_set, args)
            state.end_epoch(dev.scores, score=-dev.scores["dev_loss"], picture=dev.picture)


@torch.no_grad()
def validate(mmlp: MMLP, dev_set: ClipDataset, args: Options) -> DevScores:
    """Eq. (6) on the dev split, with a few diagnostics. Each rank takes whole batches."""
    mmlp.eval()
    batchnorm.copy_from_first_rank(mmlp)  # ranks on a CPU have no SyncBatchNorm, and drift apart
    groups = list(BatchSampler(range(len(dev_set)), args.batch_size, drop_last=False))

    summaries = []
    for batch in load_batches(dev_set, ranks.share(groups), args.workers):
        losses, features = mmlp(batch)
        summaries.append(diagnostics.summarise(losses["loss"], features, batch.D, batch.texts))
    return diagnostics.combine(summaries, similarity)


if __name__ == "__main__":
    main()
