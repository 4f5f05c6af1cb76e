"""Each patch of docs/forking.md applies, trains on two ranks, saves, resumes and translates."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import LENGTHS, ROOT, finetune_flags, fork, pretrain_flags, refusal, saved
from jobs import launch

import evaluate
from support.files import read_log

PATCHES = dict(
    re.findall(
        r"(?s)## ([^\n]*)\n(?:(?!\n## ).)*?```diff\n(.*?)```",
        (ROOT / "docs/forking.md").read_text("utf-8"),
    )
)
# Runs a script, and asks it to stop after its first step.
STOP = """
import runpy, signal, sys
from support.runs.state import State
end_step = State.end_step
State.end_step = lambda *args: signal.raise_signal(signal.SIGTERM) or end_step(*args)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def has_a_head(inputs, out, source):
    assert read_log(out / "pretrain")[0]["loss_length"] > 0
    assert saved(out, "pretrain", "last").tensors["optimizer.length_head.weight.step"] == 2


def reads_keypoints(inputs, out, source):
    assert saved(out, "finetune", "last").tensors["optimizer.psi_kp.0.weight.exp_avg"].any()
    (out / "data/test0.npy").unlink()
    assert (
        "test0.npy"
        in launch(source / "translate.py", out / "data/test0", "--out", out, check=False).stderr
    )


def clips_and_warms_up(inputs, out, source):
    for stage in ("pretrain", "finetune"):
        first = read_log(out / stage, "steps.jsonl")[0]
        assert first["lr"] == pytest.approx(1e-3 / 500) and first["grad_norm"] == pytest.approx(
            1, 1e-3
        )
        assert first["unclipped_norm"] > 1.1


def trains_the_norms(inputs, out, source):
    before = hf.AutoModelForSeq2SeqLM.from_pretrained(inputs / "lm").state_dict()
    ours = {name[3:]: x for name, x in saved(out, "finetune").tensors.items() if name[3:] in before}
    assert len(ours) == 2 * 14 and not any(torch.equal(x, before[name]) for name, x in ours.items())


def takes_every_second_frame(inputs, out, source):
    # Translation never opens the frames in between, so it does not matter that one is damaged.
    clip = out / "data/test2"
    (clip / "images0002.png").write_text("damaged")
    assert launch(source / "translate.py", clip, "--out", out).stdout.startswith(f"{clip}\t")
    (clip / "images0003.png").write_text("damaged")
    assert "images0003" in launch(source / "translate.py", clip, "--out", out, check=False).stderr
    # Without the fork, its checkpoint would be given every frame.
    assert "has the setting stride" in refusal(evaluate, "--out", out)


# Two padded prompts, two beams that swap places, and a cache: against the plain model on each.
SEARCH = """
import sys, torch
from support.speed.search import PromptedDecoder
from translate import Translator
translator = Translator.load(sys.argv[1])
model, tokenizer = translator.model, translator.tokenizer
prompts, mask = tokenizer.encode_batch(["It will rain in the north of", "Hello"])
beams = torch.tensor([[[2, 500, 600], [2, 700, 800]], [[2, 900, 400], [2, 300, 200]]])
with torch.no_grad():
    decoder = PromptedDecoder(model, model.lm.get_input_embeddings()(prompts), mask)
    decoder.next_log_p(beams[:, :1, :1])
    decoder.keep(torch.tensor([0, 1]), torch.tensor([0, 0, 1, 1]))
    decoder.next_log_p(beams[:, :, :2].flip(1))
    decoder.keep(torch.tensor([0, 1]), torch.tensor([1, 0, 3, 2]))
    found = decoder.next_log_p(beams)
    for b, k in (0, 0), (1, 1):
        tokens = torch.cat([prompts[b][mask[b]], beams[b, k]])
        plain = model.lm(tokens[None]).logits[0, -1].log_softmax(0)
        torch.testing.assert_close(found[b, k], plain, atol=1e-3, rtol=0)
"""


def is_decoder_only(inputs, out, source):
    tensors = saved(out, "finetune").tensors
    for projection in ("q_proj", "k_proj", "v_proj", "o_proj"):
        assert tensors[f"lm.model.layers.29.self_attn.{projection}.lora_B.default.weight"].any()
    (source / "search.py").write_text(SEARCH)
    launch(source / "search.py", out / "finetune/best.safetensors")
    assert "patch for a decoder-only one" in refusal(evaluate, "--out", out)


SHOWS = [
    has_a_head,
    reads_keypoints,
    clips_and_warms_up,
    trains_the_norms,
    takes_every_second_frame,
    is_decoder_only,
]


@pytest.mark.parametrize("n, shows", list(enumerate(SHOWS)))
def test_a_fork(inputs, out, n, shows):
    patch, source = list(PATCHES.values())[n], fork(out / "fork")
    assert len(PATCHES) == len(SHOWS)
    assert all("/" not in name for name in re.findall(r"(?m)^\+\+\+ b/(.*)", patch))
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=source, check=True)
    (source / "stop.py").write_text(STOP)
    data = shutil.copytree(inputs / "data", out / "data")
    for name, T in {
        f"{split}{i}": T for split in LENGTHS for i, T in enumerate(LENGTHS[split])
    }.items():
        np.save(data / f"{name}.npy", np.random.default_rng(T).random((T, 75, 2)))
    flags = {
        "pretrain": [*pretrain_flags(inputs, out), "--data", data],
        "finetune": finetune_flags(out),
    }
    if shows is takes_every_second_frame:
        flags["pretrain"] += ["--stride", 2]
    if shows is is_decoder_only:
        flags["pretrain"] += ["--lm", "HuggingFaceTB/SmolLM2-135M-Instruct"]
        flags["finetune"] += ["--beams", 2, "--max-new-tokens", 4]
    for stage in flags:
        if (stage == "finetune") == bool(n % 2):  # the stage that the fork is most about
            stopped = launch(source / "stop.py", stage, *flags[stage], ranks=2, check=False)
            assert stopped.codes() == [143, 143], stopped.stderr
        start = f"at step {int((stage == 'finetune') == bool(n % 2))} of 2"
        assert start in launch(source / f"{stage}.py", *flags[stage], ranks=2).stderr
    printed = launch(
        source / "translate.py", data / "test0", "--out", out, "--max-new-tokens", 4
    ).stdout
    assert printed.startswith(f"{data / 'test0'}\t")
    shows(inputs, out, source)
