"""Three steps of each script, against the same written out plainly. And what a reader may edit."""

import ast
import math
import signal

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import (
    ROOT,
    call,
    differing,
    edited,
    finetune_flags,
    fork,
    logits_of,
    pretrain_flags,
    refusal,
    resnet_flags,
    saved,
)
from jobs import launch
from test_resume import interrupt

import finetune
import model as networks
import pretrain
from data import ClipDataset, load_batches, shuffled_groups
from model import MMSLT
from support import cli, ranks
from support.files import read_log
from support.language import Tokenizer, load_lm
from support.runs import weights as saved_weights
from support.runs.checkpoint import Checkpoint
from support.runs.network import load_network
from support.runs.training_data import open_training_data
from translate import Translator

LR, LAM, DECAY, SMOOTHING = (
    1e-5,
    0.3,
    50,
    0.2,
)  # small steps keep rounding errors small, and this decay still shows
TINY = "timm/test_resnet"  # a twentieth of ResNet18
SETTINGS = [
    "--batch-size",
    8,
    "--epochs",
    3,
    "--lr",
    LR,
    "--weight-decay",
    DECAY,
]  # a step an epoch


def plain_steps(model, data, loss_of):
    """The losses of three steps of AdamW down a cosine, which leave their weights in `model`."""
    model.to(memory_format=torch.channels_last)  # as in the scripts, for the same rounding
    dataset = ClipDataset(data.train, data.config, data.descriptions, augment_seed=0)
    weights = [w for w in model.train().parameters() if w.requires_grad]
    groups = [{"params": [w], "weight_decay": DECAY if w.dim() > 1 else 0} for w in weights]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-9, fused=True), []
    for step, share in enumerate([1, 0.75, 0.25]):
        dataset.epoch = step
        [batch] = load_batches(dataset, shuffled_groups(8, 8, 0, step, step))
        torch.manual_seed(ranks.step_seed(0, step))
        for group in optimizer.param_groups:
            group["lr"] = 1e-8 + share * (LR - 1e-8)
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, saved_weights.to_save(model)


def reference(inputs, backbone, checkpoint):
    """What each stage should give. The second starts from the checkpoint."""
    flags = [str(flag) for flag in [*resnet_flags(inputs, inputs), *SETTINGS, *backbone]]
    args = cli.parse(pretrain.Options, flags, None)
    data = open_training_data(args, None, with_descriptions=True)
    torch.manual_seed(0)
    first, tokenizer = MMSLT(data.config, load_lm(args.lm)), Tokenizer(args.lm, "en")
    second, _ = load_network(Checkpoint.read(checkpoint))
    second.psi_dm.requires_grad_(False)
    psi_te = hf.AutoModel.from_pretrained(inputs / "lm").encoder.eval().requires_grad_(False)

    def eq6(batch):
        out = first(batch.frames, batch.lengths)
        M = torch.stack([clip[real].mean(0) for clip, real in zip(out.M, out.mask, strict=True)])
        L = torch.cat(
            [psi_te(torch.tensor([tokenizer.encode(text)]))[0].mean(1) for text in batch.texts]
        )
        sim = F.cosine_similarity(M[:, None], L[None], dim=2) / first.log_tau.exp()
        align = -(sim.log_softmax(0).diagonal() + sim.log_softmax(1).diagonal()).mean() / 2
        return (
            align
            + LAM
            * sum(clip.mean() for clip in ((out.D_hat - batch.D) ** 2).split(batch.lengths))
            / 8
        )

    def eq7(batch):
        SL, labels = tokenizer.teacher_forcing(batch.texts)
        log_p = logits_of(second, SL, **batch.inputs).log_softmax(2)[labels >= 0]
        return -(
            (1 - SMOOTHING) * log_p[range(len(log_p)), labels[labels >= 0]]
            + SMOOTHING * log_p.mean(1)
        ).mean()

    return {"pretrain": plain_steps(first, data, eq6), "finetune": plain_steps(second, data, eq7)}


@pytest.fixture(scope="module")
def agrees(inputs, tmp_path_factory, request):
    """Tells whether a script gives the reference's results, with the backbone of the parameter."""
    backbone = ["--backbone", request.param]
    first = tmp_path_factory.mktemp("wiring")
    call(pretrain, *resnet_flags(inputs, first), *backbone, "--descriptions-from", inputs)
    checkpoint = first / "pretrain/best.safetensors"
    expected = reference(inputs, backbone, checkpoint)

    def check(script, out):
        stage = script.Options.stage
        flags = {
            "pretrain": [*resnet_flags(inputs, out), *backbone, "--lam", LAM],
            "finetune": [*finetune_flags(out), "--checkpoint", checkpoint],
        }
        call(script, *flags[stage], *SETTINGS)
        (losses, weights), ours = expected[stage], saved(out, stage, "last").tensors
        # Adam moves a weight by about lr even if its gradient is only rounding error, so compare
        # the typical weight. A convolution's bias before a BatchNorm has no other gradient, and it
        # moves that BatchNorm's mean.
        names = [
            name
            for name in weights
            if not (name.startswith("psi_ma") and name.endswith(("conv.bias", "mean")))
        ]
        worst = max((ours[name] - weights[name]).abs().median().item() for name in names)
        return [row["loss"] for row in read_log(out / stage)] == pytest.approx(
            losses, 1e-3
        ) and worst < LR / 2

    return check


@pytest.fixture(autouse=True)
def plain_convolutions(monkeypatch):
    """So small a ResNet would magnify the rounding of Winograd's, which has tests of its own."""
    monkeypatch.setattr("support.speed.winograd.IS_FASTER", False)


@pytest.mark.parametrize("agrees", ["resnet18", TINY], indirect=True)
@pytest.mark.parametrize("script", [pretrain, finetune])
def test_three_steps_equal_the_plain_reference(script, agrees, out):
    assert agrees(script, out)


MISTAKES = [
    ("optimizer.zero_grad()", "pass"),
    ("cosine(state.step, steps, args.lr)", "args.lr"),
    (", args.weight_decay), lr=", ", 0.0), lr="),
    ("train_set.epoch = epoch", "pass"),
    ("net.train()", "net.eval()"),
]


@pytest.mark.parametrize(
    "script, mistake",
    [
        *((script, mistake) for script in (pretrain, finetune) for mistake in MISTAKES),
        (pretrain, ("loss_align + self.args.lam *", "self.args.lam * loss_align +")),
        (finetune, ("self.args.label_smoothing", "0.0")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value[0],
)
@pytest.mark.parametrize("agrees", [TINY], indirect=True)
def test_the_reference_catches_a_mistake(script, mistake, agrees, out):
    assert not agrees(edited(script, mistake), out)


def test_clipping_a_warm_up_and_a_second_optimiser_take_only_the_script(inputs, out, monkeypatch):
    script = edited(
        pretrain,
        (
            "    steps = args",
            "    sgd = torch.optim.SGD(model.psi_dm.parameters(), 0.01, 0.9)\n    steps = args",
        ),
        (
            "    steps = args",
            "    decay = torch.optim.lr_scheduler.StepLR(sgd, 3)\n    steps = args",
        ),
        ("scaler=scaler)", "scaler=scaler, sgd=sgd, decay=decay)"),
        ("cosine(state.step, steps, args.lr)", "args.lr * min(1, (state.step + 1) / 8)"),
        ("scaler.step(optimizer)", "nn.utils.clip_grad_norm_(model.parameters(), 1)"),
        ("scaler.update()", "optimizer.step(); sgd.step(); decay.step()"),
    )
    flags = [*pretrain_flags(inputs, out), "--epochs", 2, "--descriptions-from", inputs]
    call(script, *flags, "--out", out / "calm")
    interrupt(monkeypatch, 1, lambda state: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        call(script, *flags)
    call(script, *flags)
    assert not differing(
        saved(out, "pretrain", "last").tensors, saved(out / "calm", "pretrain", "last").tensors
    )
    log = read_log(out / "pretrain")
    assert [row["lr"] for row in log] + [row["lr_sgd"] for row in log] == pytest.approx(
        [2.5e-4, 5e-4, 0.01, 0.001]
    )


@pytest.mark.parametrize(
    "part", ["model.psi_enc.layer_norm", "model.lm.lm_head"]
)  # the second has four names
def test_a_checkpoint_holds_whatever_was_trained(inputs, out, part):
    unfreeze = {"model.psi_enc.layer_norm": pretrain, "model.lm.lm_head": finetune}[part]
    scripts = {pretrain: pretrain, finetune: finetune}
    scripts[unfreeze] = edited(
        unfreeze, ("    optimizer = ", f"    {part}.requires_grad_()\n    optimizer = ")
    )
    call(scripts[pretrain], *pretrain_flags(inputs, out))
    call(scripts[finetune], *finetune_flags(out))
    lm = hf.AutoModelForSeq2SeqLM.from_pretrained(inputs / "lm")
    model = Translator.load(out / "finetune/best.safetensors").model
    for path in ("model.encoder.layer_norm", "lm_head", "model.decoder.layer_norm"):
        same = torch.equal(model.lm.get_submodule(path).weight, lm.get_submodule(path).weight)
        assert same != (model.lm.get_submodule(path) is eval(part))


def test_a_weight_that_no_loss_reaches_stays_as_it_is_on_two_ranks(inputs, out):
    heads = "self.idle, self.head = nn.Linear(2, 2), nn.Linear(C_prime, 1)\n        self.log_tau ="
    sometimes = "if 12 in batch.lengths:\n"
    sometimes += "            loss = loss + self.model.head(M_tilde).mean()\n        losses = {"
    source = fork(
        out / "fork",
        ("model.py", "self.log_tau =", heads),
        ("pretrain.py", "losses = {", sometimes),
    )
    for count in (1, 2):
        flags = [*pretrain_flags(inputs, out / str(count)), "--descriptions-from", out]
        launch(source / "pretrain.py", *flags, ranks=count)
    one, two = (saved(out / count, "pretrain", "last").tensors for count in "12")
    assert torch.equal(one["idle.weight"], two["idle.weight"]) and one.keys() == two.keys()
    assert "optimizer.idle.weight.step" not in two and two["optimizer.head.weight.step"] == 1


def test_a_weight_that_no_checkpoint_would_hold_is_refused(inputs, out):
    script = edited(
        pretrain, ("self.psi_te = ", "self.head = nn.Linear(2, 2)\n        self.psi_te = ")
    )
    assert "create it in model.py" in refusal(script, *pretrain_flags(inputs, out))


def test_a_bug_in_the_model_keeps_its_traceback(inputs, out, monkeypatch):
    monkeypatch.setattr(networks, "mlp", lambda *_: math.typo)
    with pytest.raises(AttributeError, match="typo"):
        call(pretrain, *pretrain_flags(inputs, out))


def test_imports_run_one_way():
    modules, scripts = (
        sorted(ROOT.glob("support/**/*.py")),
        {file.stem for file in ROOT.glob("*.py")},
    )
    for file in [*modules, ROOT / "data.py"]:
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {
            alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
        }
        assert imported & scripts <= {"model"}, file.name
