"""Stage 2, sign language translation (SLT): Algorithm F.2 and Eq. (7).

    torchrun --nproc_per_node 4 finetune.py     the paper's run
    python finetune.py --out DIR                after pretrain.py --out DIR, with its settings

Start reading at `main`, whose loop is that of pretrain.py. The shape letters are in model.py.

The same command resumes a run, so after you edit the code, give it a new --out.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batch, ClipDataset, frames_to_use, load_batches, shuffled_groups
from evaluate import score
from model import MMSLT, freeze
from pretrain import cosine, decay_groups
from support import batchnorm, cli, ranks
from support.errors import UserError
from support.language import IGNORE, Tokenizer, load_lm
from support.options import require_not_negative, require_positive
from support.runs.options import Stage2Options
from support.runs.preflight import check_clips
from support.runs.settings import settle_stage_2
from support.runs.state import open_state
from support.runs.training_data import TrainingData, open_training_data
from support.speed.planning import fit_to_device
from support.speed.vocabulary import restrict_vocabulary
from translate import Translator


@dataclass(frozen=True)
class Options(Stage2Options):
    """Sec. A's settings. The flags for the network and the data default to those of stage 1."""

    stage: ClassVar[str] = "finetune"

    epochs: int = 200
    """Passes over the training clips."""
    batch_size: int = 8
    """Clips in a step, over all ranks together."""
    lr: float = 1e-4
    """The learning rate that the cosine starts from."""
    weight_decay: float = 1e-3
    """AdamW's weight decay."""
    label_smoothing: float = 0.2
    """The share of Eq. (7)'s target that is spread over the whole vocabulary."""
    eval_every: int = 1
    """Translate the dev split only after every Nth epoch, and after the last."""
    freeze_visual: bool = False
    """Do not train ψ_vis (Table C.6)."""
    small_vocab: bool = False
    """Let ψ_dec write only the tokens of the training text. It is faster, and changes Eq. (7)."""

    def check(self) -> None:
        super().check()
        require_positive(self, "epochs", "batch_size", "lr", "eval_every")
        require_not_negative(self, "weight_decay", "label_smoothing")
        if self.label_smoothing >= 1:
            raise UserError("--label-smoothing must be less than 1.")


def translation_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Eq. (7), L_SLT, with label smoothing, as a mean over the tokens of the whole batch.

    logits: (B, U, vocabulary). labels: (B, U), with IGNORE on padding.
    """
    total = F.cross_entropy(
        logits.flatten(0, 1).float(),
        labels.flatten(),
        ignore_index=IGNORE,
        label_smoothing=smoothing,
        reduction="sum",
    )

    # The ranks hold unequal numbers of tokens, and DDP will average over the ranks. So divide
    # by the mean number of tokens on a rank. Then every token of the batch weighs the same.
    tokens_here = (labels != IGNORE).sum().reshape(1)
    tokens_by_rank = ranks.all_gather(tokens_here)
    return total / tokens_by_rank.float().mean()


class SLT(nn.Module):
    """A batch in, its losses out. It is a module because DDP tracks only a `forward`."""

    def __init__(self, model: MMSLT, tokenizer: Tokenizer, args: Options) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.args = args

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """All the losses are logged, and "loss" is minimised."""
        out = self.model(**batch.inputs)  # F.2 lines 5-7

        # ψ_dec reads the true sentence, and after each token must predict the next. For mBART:
        #     SL_in     </s>    de_DE   es      regnet     (</s> serves as ⟨BOS⟩)
        #     labels    de_DE   es      regnet  </s>       (de_DE is the token for German)
        SL_in, labels = self.tokenizer.teacher_forcing(batch.texts)  # both (B, U)

        # F.2 line 8. The paper passes the average M̃. Like the authors' code, we pass all of M.
        logits = self.model.decode(out.M, out.mask, SL_in)  # (B, U, vocabulary)

        loss = translation_loss(logits, labels, self.args.label_smoothing)  # Eq. (7)
        return {"loss": loss}


@cli.command
def main(argv: list[str]) -> None:
    """Algorithm F.2."""
    # Parse the flags. `parent` is stage 1's checkpoint, which supplies those that were not typed.
    args, parent = settle_stage_2(Options, argv, __doc__)
    device = ranks.start()

    # F.2 line 1: the clips SV and the sentences SL. Only an ablation needs descriptions too.
    needs_true_D = args.descriptions and not args.mapper  # Table 3, rows 2 and 4
    data = open_training_data(args, parent, with_descriptions=needs_true_D)
    train_set = ClipDataset(
        data.train, data.config, data.descriptions, augment_seed=args.seed, thin=True
    )

    # F.2 line 1: ψ_dec is as mBART was pre-trained, and the other parts are as stage 1 left them.
    torch.manual_seed(args.seed)
    tokenizer = Tokenizer(args.lm, data.lang)
    model = MMSLT(data.config, load_lm(args.lm, args.lm_bf16))
    if parent is not None:  # --from-scratch has none
        parent.load_into(model, data.encoder, data.extractor)
    if data.extractor is not None:  # not in the paper: the clips are features of a frozen ψ_vis
        data.extractor.load_into(model)

    freeze(model.psi_dm)  # F.2 line 2
    freeze(model.log_tau)  # τ has no part in this stage
    if args.freeze_visual:  # Table C.6
        freeze(model.psi_vis)
    if args.small_vocab:  # not in the paper
        restrict_vocabulary(model, tokenizer, tokenizer.tokens_in(data.train))
    slt = SLT(model, tokenizer, args).to(device)

    # Refuse now any sentence or dev clip that is too long for the language model.
    longest = check_clips(data, model, tokenizer, frames_to_use)
    fit_to_device(model, args, longest)  # the ResNet runs in chunks if need be, as in stage 1
    batchnorm.synchronise(model)  # SyncBatchNorm, if there are several GPUs

    optimizer = torch.optim.AdamW(
        decay_groups(slt, args.weight_decay), lr=args.lr, betas=(0.9, 0.98), eps=1e-9, fused=True
    )
    steps = args.epochs * (len(train_set) // args.batch_size)

    # Mixed precision. Only fp16 needs its loss scaled, and otherwise the scaler does nothing.
    dtype = args.dtype
    autocast = torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    # `state` logs and saves. If the run was stopped earlier, it restores all that it is given.
    with open_state(args, model, data, parent, optimizer=optimizer, scaler=scaler) as state:
        net: nn.Module = slt
        if ranks.SIZE > 1:
            net = DistributedDataParallel(slt, find_unused_parameters=True)

        for epoch in range(state.epoch, args.epochs):  # F.2 line 3
            net.train()
            train_set.epoch = epoch
            groups = shuffled_groups(len(train_set), args.batch_size, args.seed, epoch, state.step)

            for batch in load_batches(train_set, groups, args.workers):  # F.2 line 4
                state.start_step()
                torch.manual_seed(ranks.step_seed(args.seed, state.step))  # for dropout
                for group in optimizer.param_groups:
                    group["lr"] = cosine(state.step, steps, args.lr)

                with autocast:
                    losses = net(batch)  # F.2 lines 5-8, and Eq. (7)

                # F.2 line 9
                scaler.scale(losses["loss"]).backward()  # DDP averages the ranks' gradients
                scaler.step(optimizer)
                scaler.update()

                state.end_step(losses)  # adds 1 to state.step
                optimizer.zero_grad()

            is_last = epoch + 1 == args.epochs
            if (epoch + 1) % args.eval_every != 0 and not is_last:  # not in the paper
                state.end_epoch(dev={}, score=None)
                continue

            # F.2 line 12. Like the authors' code, we keep the epoch with the highest dev BLEU-4.
            scores, examples = validate(model, tokenizer, data, args)
            state.end_epoch(scores, score=scores["dev_bleu4"], examples=examples)


def validate(
    model: MMSLT, tokenizer: Tokenizer, data: TrainingData, args: Options
) -> tuple[dict[str, float], list[tuple[str, str]]]:
    """Translate and score the dev split. Also returns three references, with their translations."""
    batchnorm.copy_from_first_rank(model)  # ranks on a CPU have no SyncBatchNorm, and drift apart

    # translate.py runs an eval-mode copy of the model, without gradients. It calls `encode` once.
    # Then it calls `decode` for one token after another, each time on the 8 likeliest sentences
    # so far: Sec. A's beam search, with a length penalty of 1.
    translator = Translator(model, tokenizer, args.max_new_tokens, args.beams, workers=args.workers)
    hypotheses = translator.translate_split(data.dev, data.descriptions)
    references = [clip.text for clip in data.dev]

    scores = score(hypotheses, references)
    examples = list(zip(references, hypotheses, strict=True))[:3]
    return {"dev_bleu4": scores["bleu4"], "dev_rouge_l": scores["rouge_l"]}, examples


if __name__ == "__main__":
    main()
