"""Each fast path of training against its obvious slow version, and what a step asks of the device. Nothing is timed."""

import copy
import math
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, call, clips_of, finetune_flags, pretrain_flags, saved, store_of
from hypothesis import given
from hypothesis import strategies as st
from test_model import frames
import data
import finetune
import pretrain
from benchmarks import baseline, operators
from model import Config, ModalityAdapter, VisualEncoder
from support import memory, ranks
from support.state import State

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@given(LENGTHS)
def test_the_packed_adapter_equals_a_loop_over_the_clips(lengths):
    torch.manual_seed(0)
    adapter, x = ModalityAdapter([5], 4, joint=True).double(), torch.randn(sum(lengths), 5).double().requires_grad_()
    clips = [F.pad(clip.T, (8, 8 + -len(clip) % 4), mode="replicate") for clip in x.split(lengths)]
    for block in adapter.branches[0]:
        clips = [block.conv(clip) for clip in clips]
        steps = block.norm(torch.cat(clips, dim=1).T).T.relu()
        clips = [F.max_pool1d(clip, 2) for clip in steps.split([clip.shape[1] for clip in clips], dim=1)]
    slow = adapter.mlp(torch.cat(clips, dim=1).T)
    fast = torch.cat([clip[: math.ceil(T / 4) + 1] for clip, T in zip(adapter(x, lengths), lengths, strict=True)])
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in (fast, slow)))


@given(LENGTHS)
def test_the_packed_eq2_equals_a_loop_over_the_clips(lengths):
    D_hat, D = torch.randn(2, sum(lengths), 3)
    slow = sum(clip.square().sum(1).mean() for clip in (D_hat - D).split(lengths)) / len(lengths)
    torch.testing.assert_close(pretrain.description_loss(D_hat, D, lengths), slow)


def test_one_warp_for_the_batch_equals_one_for_each_clip(inputs):
    loader, clips = data.Loader(Config()), clips_of(inputs / "data")  # 47 frames of 256 px, in two pieces
    [together], alone = loader.batches(clips, 8, range(8)), list(loader.batches(clips, 1, range(8)))
    assert (together.frames.int() - torch.cat([batch.frames for batch in alone])).abs().max() <= 1


def test_lora_equals_pefts(network):
    (ours, tokenizer), results = network(), []
    SL, _ = tokenizer.teacher_forcing(["rain today", "snow"], None, CPU)
    for model in (ours, baseline.prepare(copy.deepcopy(ours))):
        torch.manual_seed(0)
        (logits := model.train().lm(SL, decoder_input_ids=SL).logits).square().mean().backward()
        results.append((logits, {name: x.grad for name, x in model.lm.named_parameters() if x.requires_grad}))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert "peft" in type(model.psi_enc.layers[0].self_attn.q_proj).__module__ and len(results[0][1]) == 48


def test_weights_cast_once_give_what_autocast_gives_and_leave_the_originals(network):
    (slow, tokenizer), (fast, _) = (network(video=False, mapper=False) for _ in "ab")
    for model in (slow, fast):
        model.psi_enc.layers[0].fc1.bias.requires_grad_()  # a layer that trains is left to autocast
    memory.fit_to_device(fast, pretrain.Options(precision="bf16"), 9)
    (SL, _), D, results = tokenizer.teacher_forcing(["rain today"], None, CPU), torch.randn(9, 24), []
    for model in (slow, fast):
        with torch.autocast("cpu", torch.bfloat16), operators.Calls() as calls:
            logits = model.eval()(None, [9], SL, D=D).logits
        logits.sum().backward()
        results.append((logits, model.psi_enc.layers[0].fc1.bias.grad, model.state_dict(), calls.counts))
    torch.testing.assert_close(results[0][:3], results[1][:3], atol=0, rtol=0)
    assert results[0][3]["_to_copy.default"] - results[1][3]["_to_copy.default"] == 2 * (24 + 8 - 1)


@given(
    st.lists(st.integers(1, 3000), min_size=1, max_size=3),
    st.integers(1, 300),
    st.floats(-50, 4000),
    st.floats(0.01, 0.6),
)
def test_the_plan_fits_and_computes_again_only_what_does_not(counts, chunk, room, lean):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "collect", lambda _: counts)
        plan, *others = (memory.plan_chunks(N, chunk, room, lean, on_gpu=True) for N in counts)
    size, cost = max(counts) / len(plan), {"all": 1, "convolutions": lean, "none": 0}
    used = size * sum(cost[keeps] for keeps in plan)
    assert all(other == plan for other in others) and len(plan) <= min(counts) and plan[-1] == "all"
    assert used <= max(room, size) + 1e-6
    assert plan == ["all"] if max(counts) <= room else size <= chunk or len(plan) == min(counts)
    assert "none" not in plan or used + size * lean > room - 1e-6
    assert "none" in plan or "convolutions" not in plan or used + size * (1 - lean) > room - 1e-6


def test_a_frames_activations_are_measured():
    psi_vis = VisualEncoder(Config(imagenet=False))
    whole, lean = memory.activation_bytes(lambda x: psi_vis.features(x, False), torch.zeros(4, 3, 224, 224))
    outputs = 4 * 64 * 56**2 + 5 * (128 * 28**2 + 256 * 14**2 + 512 * 7**2)  # of the convolutions after the stem
    assert whole == pytest.approx(22.2e6, 0.01) and lean == pytest.approx(4 * outputs, abs=1)
    assert psi_vis.backbone.bn1.num_batches_tracked == 0


def test_keeping_the_convolutions_computes_only_the_stem_again():
    psi_vis, counts = VisualEncoder(Config(imagenet=False)), {}
    for keeps in ("all", "convolutions", "none"):
        psi_vis.plan = lambda N, keeps=keeps: [keeps, "all"]
        with operators.Calls() as calls:
            psi_vis(frames(4)).sum().backward()
        counts[keeps] = calls.counts["convolution.default"]
    assert counts == {"all": 40, "convolutions": 41, "none": 60}


@pytest.mark.parametrize(
    "gigabytes, kinds", [(80, {"all"}), (24, {"convolutions", "all"}), (16, {"none", "convolutions", "all"})]
)
def test_nothing_is_computed_twice_where_the_papers_batch_fits(network, monkeypatch, gigabytes, kinds):
    model, _ = network(image_size=224)
    monkeypatch.setattr(memory, "device_bytes", lambda: gigabytes * 1e9)
    memory.fit_to_device(model, pretrain.Options(), 475)
    assert set(plan := model.psi_vis.plan(16 * 116)) == kinds and len(plan) == 29


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.device_bytes() > 1e9
    (tmp_path / "memory.max").write_text("123456\n")
    assert memory.device_bytes() == 123456 or not memory.Path("/proc/self/cgroup").exists()


def test_the_operator_calls_do_not_depend_on_the_number_of_clips(tmp_path):
    for counts in operators.count_both_stages(tmp_path, layers=1).values():
        few, many = counts.values()
        assert few == many > 100


@pytest.mark.parametrize("script", [pretrain, finetune])
def test_a_step_never_waits_for_the_device(inputs, network, monkeypatch, script):
    """A tensor on the meta device has no values, so to read one, or to select by one, is an error."""

    class Copies(operators.Calls):
        def __torch_dispatch__(self, operator, types, args=(), options=None):
            if operator is torch.ops.aten._to_copy.default and options.get("device", args[0].device) != args[0].device:
                assert options.get("non_blocking"), "a blocking copy"
            return super().__torch_dispatch__(operator, types, args, options)

    (model, tokenizer), clips, autocast = network(), clips_of(inputs / "data")[:4], torch.autocast
    net = script.SLT(model, tokenizer, script.Options()) if script is finetune else None
    net = net or pretrain.MMLP(model, tokenizer, clips, pretrain.Options())
    net.L_tilde_of = {text: x.to("meta") for text, x in getattr(net, "L_tilde_of", {}).items()}
    model.vocab = tokenizer.vocabulary(clips)
    model.train().to("meta").psi_vis.plan = lambda N: ["none", "convolutions", "all"]
    (store := store_of(inputs, clips[0])).check(clips)
    (loader := data.Loader(model.config, store)).device = torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    with Copies():
        losses = net(next(loader.batches(clips, 4, range(4))))
        (losses[0] if script is pretrain else losses)["loss"].backward()
    assert model.psi_vis.backbone.conv1.weight.grad.is_meta


def test_a_loss_is_read_only_to_log_or_save_and_every_weight_that_trains_is_used(inputs, out, monkeypatch):
    """DDP waits for the device in each step that leaves a weight without a gradient."""
    record, mean, read, now = State.record, ranks.mean, set(), []

    def watched(state, *args):
        assert all(weight.grad is not None for weight in state.model.parameters() if weight.requires_grad)
        now[:] = [(state.args.stage, state.step + 1)]
        record(state, *args)

    monkeypatch.setattr(State, "record", watched)
    monkeypatch.setattr(ranks, "mean", lambda numbers: read.update(now) or mean(numbers))
    call(pretrain, *pretrain_flags(inputs, out), "--batch-size", 2, "--log-every", 3)
    call(finetune, *finetune_flags(out), "--batch-size", 2)
    assert read == {("pretrain", 1), ("pretrain", 3), ("pretrain", 4), ("finetune", 1), ("finetune", 4)}


def test_compiling_keeps_the_names_and_stops_recompiling(inputs, trained, out, monkeypatch):
    graphs, after, compile_in_place, record = [], [], torch.nn.Module.compile, State.record

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda x, **options: compile_in_place(x, backend=backend, **options)
    )
    monkeypatch.setattr(State, "record", lambda *args: after.append(len(graphs)) or record(*args))
    flags = [*finetune_flags(out), "--checkpoint", trained / "pretrain/best.safetensors", "--batch-size", 2]
    try:
        call(finetune, *flags, "--epochs", 4, "--compile")  # 16 steps, with 16 pairs of lengths
    finally:
        torch.compiler.reset()
    assert after[0] >= 3 and after[7] == len(graphs) <= 9, after
    assert saved(out, "finetune").tensors.keys() == saved(trained, "finetune").tensors.keys()
    monkeypatch.undo()
    call(finetune, *flags, "--epochs", 4, "--out", out / "plain")
    compiled, plain = (saved(run, "finetune", "last").info["history"][0]["loss"] for run in (out, out / "plain"))
    assert compiled == pytest.approx(plain, 1e-3)
