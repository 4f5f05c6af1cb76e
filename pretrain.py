"""Stage 1, multimodal-language pre-training (MMLP): Algorithm F.1 and Eqs. (2), (5) and (6).

    torchrun --nproc_per_node 4 pretrain.py     the paper's run
    python pretrain.py --data DIR --lang en     your own data, on one GPU or a CPU

Start reading at `main`. The shape letters are defined in model.py.
The same command resumes a run, so after you edit the code, give it a new --out.
"""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Literal
import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from data import Batch, Loader, open_training_data
from model import MMSLT, average, freeze, psi_te
from support import checkpoint, files, memory, ranks
from support.cli import LEADER, UserError, command
from support.language import Tokenizer, check_clips
from support.state import RunOptions, open_parent, open_state
from support.video import Clip


@dataclass
class Options(RunOptions):
    stage = "pretrain"
    epochs: Annotated[int, "passes over the training clips", "> 0"] = 80
    batch_size: Annotated[int, "B of Eq. (5), over all ranks together", "> 0"] = 16
    lr: Annotated[float, "the learning rate that the cosine starts from", "> 0"] = 1e-4
    weight_decay: Annotated[float, "of AdamW", ">= 0"] = 0.2
    lam: Annotated[float, "λ of Eq. (6) (Fig. C.1)", ">= 0"] = 0.1
    align: Annotated[Literal["encoder", "adapter", "none"], "align M, SE (Table C.5) or nothing (Table 3)"] = "encoder"
    start_at_mean: Annotated[bool, "let ψ_dm start by predicting the mean D, which the paper does not"] = False
    dm_loss: Annotated[Literal["l2", "kl"], "the mapper's loss (Table C.7)"] = "l2"

    def __post_init__(self) -> None:
        if self.align != "none" and self.batch_size == 1:
            raise UserError("with --batch-size 1 a clip has no other to be told from, so Eq. (5) is always zero.")
        if self.align == "none" and not (self.descriptions and self.mapper and self.lam):
            raise UserError("without alignment and L_DM stage 1 has no loss; use finetune.py --from-scratch.")


def description_loss(D_hat: Tensor, D: Tensor, lengths: list[int], kind: str = "l2") -> Tensor:
    """Eq. (2): the mean over a clip's frames of ‖D̂ - D‖², then the mean over the clips. D̂ and D are (N, C̄)."""
    if kind == "kl":  # Table C.7: KL(softmax D ‖ softmax D̂), times C̄ to be on the scale of a sum over C̄ squares
        distance = D.shape[1] * (D.softmax(1) * (D.log_softmax(1) - D_hat.float().log_softmax(1))).sum(1)
    else:
        distance = (D_hat.float() - D).square().sum(1)  # (N,)
    T = torch.from_numpy(np.repeat(lengths, lengths)).to(D.device, non_blocking=True)  # (N,), of each frame's clip
    return (distance / T).sum() / len(lengths)


def similarity(M_tilde: Tensor, L_tilde: Tensor) -> Tensor:
    """sim(M̃_j, L̃_k), the cosine, for each clip j and sentence k: (B, B)."""
    with torch.autocast(M_tilde.device.type, enabled=False):  # 1/τ would magnify the rounding of half floats
        return F.normalize(M_tilde, dim=1) @ F.normalize(L_tilde, dim=1).T


def alignment_loss(M_tilde: Tensor, L_tilde: Tensor, tau: Tensor) -> Tensor:
    """Eq. (5): each clip must pick its sentence from the batch, and each sentence its clip. M̃ and L̃ are (B, C')."""
    logits = similarity(M_tilde, L_tilde) / tau
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


class MMLP(nn.Module):
    """A batch in, its losses out. Create any new weight in model.py, and use it in this `forward`, which DDP wraps."""

    def __init__(self, model: MMSLT, tokenizer: Tokenizer, clips: list[Clip], args: Options) -> None:
        super().__init__()
        self.model, self.args, texts = model, args, sorted({clip.text for clip in clips}, key=lambda x: (len(x), x))
        # F.1 line 3: ψ_te is frozen, so each sentence is encoded once. ψ_de has done its part in describe.py.
        self.L_tilde_of = dict(zip(texts, psi_te(model.psi_enc, list(map(tokenizer.encode, texts))), strict=True))

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The losses, which are all logged and of which `loss` is minimised, and for the dev pass M̃ and D̂."""
        model, args = self.model, self.args
        # fmt: off
        out = model(batch.frames, batch.lengths, **batch.streams)               #              F.1 lines 6-8
        aligned = out.SE if args.align == "adapter" else out.M                  # (B, T', C')
        M_tilde = average(aligned, out.mask)                                    # (B, C')      F.1 line 8
        L_tilde = torch.stack([self.L_tilde_of[text] for text in batch.texts])  # (B, C')      F.1 line 8
        # fmt: on
        if self.training:  # a rank holds only its share of the batch, and Eq. (5) contrasts all B clips
            M_tilde, L_tilde = ranks.all_gather(M_tilde), ranks.all_gather(L_tilde)  # now B rows, with gradients

        loss_align = loss_dm = M_tilde.new_zeros(())  # an ablation may leave one of them out
        if args.align != "none":
            loss_align = alignment_loss(M_tilde, L_tilde, tau=model.log_tau.exp().clamp(min=0.01))  # Eq. (5)
        if model.psi_dm is not None:
            loss_dm = description_loss(out.D_hat, batch.streams["D"], batch.lengths, args.dm_loss)  # Eq. (2)
        # Eq. (2) sums over C̄ = 768 dimensions. The authors' code averages over them, and λ = 0.1 is tuned to that.
        loss = loss_align + args.lam * loss_dm / args.description_width  # Eq. (6)
        return {"loss": loss, "loss_align": loss_align, "loss_dm": loss_dm}, M_tilde, out.D_hat


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict]:
    """Whatever is not frozen, for AdamW. Biases, norms and τ, which have fewer than two axes, do not decay."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [weight for weight in weights if weight.dim() >= 2], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.dim() < 2], "weight_decay": 0.0},
    ]


def cosine(step: int, steps: int, first: float, last: float = 1e-8) -> float:
    """The learning rate of Sec. A, which the loop sets by hand at each step."""
    return last + (first - last) * (1 + math.cos(math.pi * step / steps)) / 2


@command
def main(args: Options) -> None:
    """Algorithm F.1. Under torchrun each rank, one process with one GPU, runs this on its share of every batch."""
    device, dtype = ranks.start(), ranks.autocast_type(args.precision)
    parent = open_parent(args)  # the checkpoint of --init-from, or None
    data = open_training_data(args, described=args.descriptions)  # F.1 line 1. It fills in C̄ and more in `args`.
    train, dev, descriptions = data
    loader = Loader(args, descriptions, args.workers)

    torch.manual_seed(args.seed)
    model, tokenizer = checkpoint.build(vars(args), device, fresh=True)  # F.1 line 2. Of ψ_enc only LoRA trains.
    if parent:
        parent.initialise(model)
    if args.start_at_mean and model.psi_dm:  # BERT's [CLS] is nearly all mean, which takes many steps to learn
        mean = torch.tensor(np.mean([descriptions.features(x).mean(0) for x in train[:: len(train) // 256 + 1]], 0))
        model.psi_dm[2].load_state_dict({"bias": mean, "weight": torch.zeros(len(mean), model.lm.config.d_model)})
    freeze(model.psi_dec)  # it has no part in this stage
    T, _ = check_clips(train, dev, model, tokenizer)
    mmlp = MMLP(model, tokenizer, train + dev, args)
    memory.fit_to_device(model, args, T)  # ψ_vis takes the frames in chunks, if they do not fit at once
    if ranks.SIZE > 1 and device.type == "cuda":
        convert_sync_batchnorm(model)  # in place

    optimizer = torch.optim.AdamW(decay_groups(mmlp, args.weight_decay), args.lr, (0.9, 0.98), eps=1e-9, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # to clip, call its unscale_ first
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    steps = args.epochs * (len(train) // args.batch_size)

    # fmt: off
    with open_state(args, model, data, parent, optimizer=optimizer, scaler=scaler) as state:  # resumes these too
        net = DistributedDataParallel(mmlp, find_unused_parameters=True) if ranks.SIZE > 1 else mmlp
        for epoch in range(state.epoch, args.epochs):                               # F.1 line 4
            net.train()
            for batch in loader.epoch(train, args, epoch, state.step):              # F.1 line 5
                torch.manual_seed(ranks.step_seed(args.seed, state.step))           # for dropout
                for group in optimizer.param_groups:
                    group["lr"] = cosine(state.step, steps, args.lr)
                with autocast:
                    losses, _, _ = net(batch)                                       # F.1 lines 6-8, Eq. (6)
                # One backward pass and one step do lines 9 and 10, because L_DM depends on ψ_vis and ψ_dm alone.
                scaler.scale(losses["loss"]).backward()                             # DDP averages over the ranks
                scaler.step(optimizer)                                              # F.1 lines 9-10
                scaler.update()
                state.record(losses, batch.waited)                                  # state.step += 1; logs and saves
                optimizer.zero_grad()
            with autocast:
                scores, picture = dev_scores(mmlp, dev, loader, args.batch_size)
            is_best = state.end_epoch(scores, score=-scores["dev_loss"])            # F.1 line 13: keeps the best
            if is_best and LEADER:
                files.write(state.folder / "similarity.json", json.dumps(picture))  # for the report
    # fmt: on


@torch.no_grad()
def dev_scores(mmlp: MMLP, dev: list[Clip], loader: Loader, B: int) -> tuple[dict[str, float], dict]:
    """The dev split's scores, and the cosines of Eq. (5) in its first batch. Each rank takes whole batches."""
    ranks.broadcast_batchnorm(mmlp.eval())
    mine = [clip for start in ranks.share(range(0, len(dev), B)) for clip in dev[start : start + B]]
    L_tilde, sums, pictures = torch.stack([mmlp.L_tilde_of[clip.text] for clip in dev]), [], []
    for batch in loader.batches(mine, B):
        losses, M_tilde, D_hat = mmlp(batch)
        cosines = similarity(M_tilde, L_tilde)  # with every dev sentence, not only the batch's
        right = sum(dev[k].text == text for k, text in zip(cosines.argmax(1).tolist(), batch.texts, strict=True))
        sums.append({"loss": len(M_tilde) * losses["loss"].item(), "right": right})
        pictures.append({"texts": batch.texts, "cosines": cosines[:, :B].tolist()})
        if mmlp.model.psi_dm:
            D, D_hat = batch.streams["D"].cpu().double(), D_hat.cpu()
            sums[-1] |= {"error": (D_hat - D).square().sum(), "D²": D.square().sum(), "D": D.sum(0), "N": len(D)}
    sums = ranks.collect(sums)
    total: dict = {name: sum(each[name] for each in sums) for name in sums[0]}
    scores = {"dev_loss": total["loss"] / len(dev), "dev_accuracy": total["right"] / len(dev)}
    if mmlp.model.psi_dm:  # 1 - Σ‖D̂ - D‖² / Σ‖mean D - D‖², where the second sum is Σ‖D‖² - ‖ΣD‖² / N
        variance = total["D²"] - total["D"].square().sum() / total["N"]
        scores["dev_dm_explained"] = 1 - float(total["error"] / max(variance, 1e-6))
    return scores, pictures[0] if LEADER else {}


if __name__ == "__main__":
    main()
