"""Stage 2, sign language translation (SLT): Algorithm F.2 and Eq. (7).

    torchrun --nproc_per_node 4 finetune.py     the paper's run
    python finetune.py --out DIR                after pretrain.py --out DIR, whose settings it takes over

Start reading at `main`. The shape letters are defined in model.py.
The same command resumes a run, so after you edit the code, give it a new --out.
"""

from dataclasses import dataclass
from typing import Annotated
import torch
import torch.nn.functional as F
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from data import Batch, Loader, open_training_data
from evaluate import score
from model import MMSLT, freeze
from pretrain import cosine, decay_groups
from support import checkpoint, memory, ranks
from support.cli import SearchOptions, UserError, command
from support.language import IGNORE, Tokenizer, check_clips
from support.state import RunOptions, open_parent, open_state
from support.video import Clip
from translate import Translator


@dataclass
class Options(RunOptions, SearchOptions):
    stage = "finetune"
    epochs: Annotated[int, "passes over the training clips", "> 0"] = 200
    batch_size: Annotated[int, "clips in a step, over all ranks together", "> 0"] = 8
    lr: Annotated[float, "the learning rate that the cosine starts from", "> 0"] = 1e-4
    weight_decay: Annotated[float, "of AdamW", ">= 0"] = 1e-3
    label_smoothing: Annotated[float, "the share of Eq. (7)'s target spread over the vocabulary", ">= 0", "< 1"] = 0.2
    checkpoint: Annotated[str | None, "stage 1's checkpoint (default: OUT/pretrain/best.safetensors)"] = None
    from_scratch: Annotated[bool, "do without stage 1 (Table 3, rows 1 and 2)"] = False
    freeze_visual: Annotated[bool, "do not train ψ_vis (Table C.6)"] = False
    small_vocab: Annotated[bool, "let ψ_dec write only the training text's tokens: faster, but another loss"] = False

    def __post_init__(self) -> None:
        if self.from_scratch and self.descriptions and self.mapper:
            raise UserError("only stage 1 trains the mapper, so --from-scratch needs --no-mapper or --no-descriptions.")
        if self.init_from and (self.checkpoint or self.from_scratch):
            raise UserError("--init-from takes the place of stage 1, so leave out --checkpoint and --from-scratch.")


def translation_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Eq. (7), label-smoothed, as a mean over the global batch's tokens. It skips padding, labelled IGNORE."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), label_smoothing=smoothing, reduction="sum")
    # Ranks hold unequal numbers of tokens and DDP averages over ranks, so each divides by the average number.
    return total / ranks.all_gather((labels != IGNORE).sum()[None]).float().mean()


class SLT(nn.Module):
    """A batch in, its losses out. Create any new weight in model.py, and use it in this `forward`, which DDP wraps."""

    def __init__(self, model: MMSLT, tokenizer: Tokenizer, args: Options) -> None:
        super().__init__()
        self.model, self.tokenizer, self.args = model, tokenizer, args

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        # ψ_dec is given each true sentence SL, and at each token must predict the next, its label. Both are (B, U).
        SL, labels = self.tokenizer.teacher_forcing(batch.texts, self.model.vocab, batch.frames.device)
        out = self.model(batch.frames, batch.lengths, SL, **batch.streams)  # F.2 lines 5-8; ψ_dec attends to M, not M̃
        return {"loss": translation_loss(out.logits, labels, self.args.label_smoothing)}  # Eq. (7)


@command
def main(args: Options) -> None:
    """Algorithm F.2. Under torchrun each rank, one process with one GPU, runs this on its share of every batch."""
    device, dtype = ranks.start(), ranks.autocast_type(args.precision)
    parent = open_parent(args, args.checkpoint, needs_stage_1=not args.from_scratch)
    # F.2 line 1. Only an ablation without the mapper reads descriptions here.
    data = open_training_data(args, described=args.descriptions and not args.mapper)
    train, dev, descriptions = data
    loader = Loader(args, descriptions, args.workers)

    torch.manual_seed(args.seed)
    if parent and not args.init_from:
        model, tokenizer = parent.network(device, **vars(args))  # F.2 line 1: stage 1's weights; ψ_dec as pre-trained
    else:
        model, tokenizer = checkpoint.build(vars(args), device, fresh=True)
        if parent and "psi_dm" in parent.initialise(model):
            raise UserError(f"{parent.path} has no mapper that fits, and only pretrain.py trains one; start there.")
    freeze(model.psi_dm, model.log_tau)  # F.2 line 2. τ has no part in this stage.
    if args.freeze_visual:
        freeze(model.psi_vis)
    if args.small_vocab:
        model.vocab = tokenizer.vocabulary(train).to(device)
    T, U = check_clips(train, dev, model, tokenizer)
    slt = SLT(model, tokenizer, args)
    memory.fit_to_device(model, args, T, U)  # ψ_vis takes the frames in chunks, if they do not fit at once
    if ranks.SIZE > 1 and device.type == "cuda":
        convert_sync_batchnorm(model)  # in place

    optimizer = torch.optim.AdamW(decay_groups(slt, args.weight_decay), args.lr, (0.9, 0.98), eps=1e-9, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # to clip, call its unscale_ first
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    steps = args.epochs * (len(train) // args.batch_size)

    # fmt: off
    with open_state(args, model, data, parent, optimizer=optimizer, scaler=scaler) as state:  # resumes these too
        net = DistributedDataParallel(slt, find_unused_parameters=True) if ranks.SIZE > 1 else slt
        for epoch in range(state.epoch, args.epochs):                               # F.2 line 3
            net.train()
            for batch in loader.epoch(train, args, epoch, state.step):              # F.2 line 4
                torch.manual_seed(ranks.step_seed(args.seed, state.step))           # for dropout
                for group in optimizer.param_groups:
                    group["lr"] = cosine(state.step, steps, args.lr)
                with autocast:
                    losses = net(batch)                                             # F.2 lines 5-8, Eq. (7)
                scaler.scale(losses["loss"]).backward()                             # DDP averages over the ranks
                scaler.step(optimizer)                                              # F.2 line 9
                scaler.update()
                state.record(losses, batch.waited)                                  # state.step += 1; logs and saves
                optimizer.zero_grad()
            scores, examples = dev_scores(model, tokenizer, dev, loader, args)
            state.end_epoch(scores, score=scores["dev_bleu4"], examples=examples)   # F.2 line 12: keeps the best
    # fmt: on


def dev_scores(model: MMSLT, tokenizer: Tokenizer, dev: list[Clip], loader: Loader, args: Options) -> tuple[dict, list]:
    """Translate the dev split with an eval-mode copy of the model, each rank its share, and score it as one corpus."""
    ranks.broadcast_batchnorm(model)
    translations = Translator(model, tokenizer, args.max_new_tokens, args.beams).split(dev, loader)
    scores = score(texts := [translation.text for translation in translations], [clip.text for clip in dev])
    examples = [(clip.text, text) for clip, text in zip(dev[:3], texts, strict=False)]
    return {"dev_bleu4": scores["bleu4"], "dev_rouge_l": scores["rouge_l"]}, examples


if __name__ == "__main__":
    main()
