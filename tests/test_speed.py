"""Each fast or frugal path of training, against its obvious version. Nothing is timed."""

import copy

import pytest
import torch
from helpers import Calls, call, finetune_flags, logits_of, resnet_flags, saved
from hypothesis import given
from hypothesis import strategies as st
from test_model import frames
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import finetune
import pretrain
from model import Config, VisualEncoder
from support import ranks
from support.errors import UserError
from support.runs.preflight import Longest
from support.runs.state import State
from support.speed import allocator, batching, memory, winograd
from support.speed.chunks import InChunks
from support.speed.memory import Activations
from support.speed.padding import skip_padding
from support.speed.planning import Planner, fit_to_device


def chunked(encoder, plan):
    """A copy of ψ_vis that follows this plan."""
    encoder = copy.deepcopy(encoder)
    encoder.backbone = InChunks(encoder.backbone)
    encoder.backbone.plan = lambda N: plan
    return encoder


class Results(TorchDispatchMode):
    """Follows the memory of each operator's results, without keeping it alive."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), options=None):
        result = operator(*args, **options or {})
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self.sizes[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        return result


def saved_bytes(encoder, video):
    """Run a step, and return what the forward pass kept for the backward pass."""
    with Results() as results:
        V = encoder(video)
    kept = sum(size for storage, size in results.sizes.items() if not storage.expired())
    V.square().sum().backward()
    return V, kept


@pytest.mark.parametrize("keeps, share", [("none", 0.3), ("convolutions", 0.55)])
def test_recomputed_chunks_give_the_same_step_in_less_memory(keeps, share):
    video, plain = frames(32, 64), VisualEncoder(Config(imagenet=False))
    holding, recomputing = chunked(plain, ["all"] * 4), chunked(plain, [keeps] * 3 + ["all"])
    (V, much), (again, little) = saved_bytes(holding, video), saved_bytes(recomputing, video)
    assert torch.equal(V, again) and (share - 0.15) * much < little < share * much
    for a, b in zip(holding.parameters(), recomputing.parameters(), strict=True):
        assert torch.equal(a.grad, b.grad)

    # A chunk takes every fourth frame, so it spans all clips. One alone moves the statistics.
    torch.testing.assert_close(V[3::4], plain(video[3::4]), atol=1e-4, rtol=1e-3)
    assert recomputing.backbone.bn1.num_batches_tracked == 1
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict())


def test_a_layer_that_is_replaced_after_fitting_is_the_one_that_runs():
    psi_vis = chunked(VisualEncoder(Config(imagenet=False)), ["all"])
    psi_vis.backbone.fc = torch.nn.Linear(512, 3)
    assert psi_vis(frames(2)).shape == (2, 3) and "backbone.fc.bias" in psi_vis.state_dict()


def test_every_chunk_gives_syncbatchnorm_its_running_statistics(monkeypatch):
    """Without them its CUDA kernel takes the input's type, and fails on the float32 counts."""
    monkeypatch.setattr(winograd, "IS_FASTER", False)  # its mode would call the spy twice
    encoder = chunked(VisualEncoder(Config(imagenet=False)), ["none", "convolutions", "all"])
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
    calls, batch_norm = [], torch.nn.functional.batch_norm

    def watched(x, running_mean, running_var, weight, bias, training, momentum, eps):
        calls.append((x.dtype, running_mean.dtype, running_var.dtype, momentum))
        return batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)

    monkeypatch.setattr(torch.nn.functional, "batch_norm", watched)  # its way on one rank
    with torch.autocast("cpu", torch.bfloat16):
        V = encoder(frames(6))
    V.sum().backward()
    # 20 layers, for 3 chunks, and for 2 of them again.
    assert calls == [(torch.bfloat16, torch.float32, torch.float32, 0.1)] * 100
    assert isinstance(encoder.backbone.bn1, torch.nn.SyncBatchNorm)
    assert (encoder.backbone.bn1.num_batches_tracked, encoder.backbone.bn1.momentum) == (1, 0.1)


@pytest.mark.parametrize("layer", ["psi_enc.layers.0.fc1", "psi_vis.backbone.layer4.1.conv2"])
def test_a_layer_that_is_unfrozen_after_fitting_trains_in_bf16(network, layer):
    model, tokenizer = network()
    model.requires_grad_(False)
    names, weights = list(model.state_dict()), dict(model.named_parameters())
    fit_to_device(model, pretrain.Options(precision="bf16", image_size=32), Longest(9, 4))
    assert set(model.state_dict()) == set(names)
    assert list(dict(model.named_parameters())) == list(weights)
    assert not any("forward" in vars(module) for module in model.modules())

    weight = model.get_submodule(layer).weight.requires_grad_()
    SL, _ = tokenizer.teacher_forcing(["rain today"])
    with torch.autocast("cpu", torch.bfloat16):
        logits = logits_of(model.train(), SL, frames(3), [3])
    logits.square().sum().backward()
    assert weight.grad.any()


@given(
    st.lists(st.integers(1, 3000), min_size=1, max_size=3),
    st.integers(1, 300),
    st.floats(-50, 4000),
    st.floats(0.01, 0.6),
)
def test_the_plan_fits_and_computes_again_only_what_does_not(counts, chunk, room, lean):
    planner = Planner(chunk, room + 0.25 * max(counts), 0.25, Activations(1, lean), True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "from_each", lambda _: counts)
        plan, *others = (planner(N) for N in counts)
    size, cost = max(counts) / len(plan), {"all": 1, "convolutions": lean, "none": 0}
    used = size * sum(cost[keeps] for keeps in plan)
    assert all(other == plan for other in others) and len(plan) <= min(counts) and plan[-1] == "all"
    assert used <= max(room, size) + 1e-6
    assert plan == ["all"] if max(counts) <= room else size <= chunk or len(plan) == min(counts)
    assert "none" not in plan or used + size * lean > room - 1e-6
    assert "none" in plan or "convolutions" not in plan or used + size * (1 - lean) > room - 1e-6


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_frames_activations_are_measured(network, is_frozen):
    model, _ = network(image_size=224)
    model.psi_vis.requires_grad_(not is_frozen)
    fit_to_device(model, pretrain.Options(), Longest(475, 20))
    frame = model.psi_vis.backbone.plan.frame
    # The outputs of the convolutions after the first.
    outputs = 4 * 64 * 56**2 + 5 * (128 * 28**2 + 256 * 14**2 + 512 * 7**2)
    assert frame.total == pytest.approx(22.2e6, 0.01) and frame.convolutions == 4 * outputs
    assert model.psi_vis.backbone.bn1.num_batches_tracked == 0


def test_keeping_the_convolutions_computes_only_the_first_again():
    psi_vis, counts = VisualEncoder(Config(imagenet=False)), {}
    for keeps in ("all", "convolutions", "none"):
        with Calls() as calls:
            chunked(psi_vis, [keeps, "all"])(frames(4)).sum().backward()
        counts[keeps] = calls.counts["convolution.default"]
    assert counts == {"all": 40, "convolutions": 41, "none": 60}


@pytest.mark.parametrize(
    "gigabytes, kinds",
    [(80, {"all"}), (32, {"convolutions", "all"}), (16, {"none", "convolutions", "all"})],
)
def test_nothing_is_computed_twice_where_the_papers_batch_fits(
    network, monkeypatch, gigabytes, kinds
):
    model, _ = network(image_size=224)
    monkeypatch.setattr(memory, "device_bytes", lambda: gigabytes * 1e9)
    fit_to_device(model, pretrain.Options(), Longest(475, 20))
    plan = model.psi_vis.backbone.plan(16 * 116)
    assert set(plan) == kinds and len(plan) == 29


@pytest.mark.parametrize("lengths", [[40, 3, 9], [1], [8, 8]])
def test_skipping_the_padding_gives_the_same_step_with_less_arithmetic(network, lengths):
    V = torch.randn(sum(lengths), 8)

    def step(prepare):
        model, _ = network(feature_width=8)
        model.psi_enc.requires_grad_()  # as a fork may
        prepare(model)
        with FlopCounterMode(display=False) as counter:
            out = model.train()(V, lengths)
        M = out.M[out.mask]
        (M * torch.randn_like(M)).sum().backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        return M, gradients, counter.get_total_flops()

    M, gradients, work = step(skip_padding)
    plain_M, plain_gradients, plain_work = step(lambda model: None)
    torch.testing.assert_close(M, plain_M)
    torch.testing.assert_close(gradients, plain_gradients, rtol=1e-3, atol=1e-3)
    assert (work < plain_work) == (len(set(lengths)) > 1)


def test_steps_that_a_forks_own_mask_hides_are_still_computed(network):
    def hidden_steps(prepare):
        model, _ = network(feature_width=8)
        prepare(model)
        SE, mask = model.psi_ma(torch.randn(40, 8 + 24), [40])
        own_mask = mask & (torch.arange(11) < 5)
        return model.psi_enc(inputs_embeds=SE, attention_mask=own_mask).last_hidden_state[0, 5:]

    assert torch.equal(hidden_steps(skip_padding), hidden_steps(lambda model: None))


def test_the_heap_is_looked_at_around_every_chunk(monkeypatch):
    limits, psi_vis = [], chunked(VisualEncoder(Config(imagenet=False)), ["none", "all"])
    psi_vis.backbone.max_heap_bytes = 5e9
    psi_vis.backbone.language_bytes = 2e9
    monkeypatch.setattr(allocator, "give_back_above", limits.append)
    psi_vis(frames(4)).sum().backward()
    assert limits == [5e9, 5e9, 3e9, 5e9, 5e9]  # the third is before the language model


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/memory.max").write_text("max\n")
    assert memory.device_bytes() > 1e9
    (tmp_path / "job/memory.max").write_text("123456\n")
    assert memory.device_bytes() == 123456


@given(
    st.lists(st.integers(1, 5000), max_size=40),
    st.integers(1, 32),
    st.sets(st.integers(0, 39)),
    st.integers(1, 9),
)
def test_every_clip_gets_its_own_result_whichever_batches_fail(lengths, batch_size, bad, fits):
    def run(groups):
        for group in groups:
            assert 0 < len(group) <= batch_size
            assert len(group) == 1 or sum(lengths[i] for i in group) <= 1400
            for i in bad.intersection(group):
                raise UserError(f"clip {i}")
            if len(group) > fits:
                raise torch.OutOfMemoryError
            yield group

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "device_bytes", lambda: 16e9)
        groups = batching.group_by_length(lengths, [False] * len(lengths), batch_size, 224)
        results = batching.run_in_groups(run, groups, names=[])
    expected = [f"clip {i}" if i in bad else str(i) for i in range(len(lengths))]
    assert [str(result) for result in results] == expected


def test_a_clip_that_does_not_fit_alone_loses_no_other_result():
    def run(groups):
        for group in groups:
            if 1 in group:
                raise torch.OutOfMemoryError
            yield group

    first, error, last = batching.run_in_groups(run, [[0, 1, 2]], names=["a", "b.mp4", "c"])
    assert (first, last) == (0, 2) and "out of memory on b.mp4" in str(error)


def test_a_loss_is_read_only_to_log_or_save_and_every_weight_that_trains_is_used(
    inputs, out, monkeypatch
):
    """DDP waits for the device in each step that leaves a weight without a gradient."""
    end_step, mean, read, now = State.end_step, ranks.mean, set(), []

    def watched(state, *args):
        assert all(
            weight.grad is not None for weight in state.model.parameters() if weight.requires_grad
        )
        now[:] = [(state.args.stage, state.step + 1)]
        end_step(state, *args)

    monkeypatch.setattr(State, "end_step", watched)
    monkeypatch.setattr(ranks, "mean", lambda numbers: read.update(now) or mean(numbers))
    call(pretrain, *resnet_flags(inputs, out), "--batch-size", 2, "--log-every", 3)
    call(finetune, *finetune_flags(out), "--batch-size", 2)
    assert read == {
        ("pretrain", 1),
        ("pretrain", 3),
        ("pretrain", 4),
        ("finetune", 1),
        ("finetune", 4),
    }


def test_compiling_keeps_the_names_and_stops_recompiling(inputs, trained, out, monkeypatch):
    graphs, after, compile_in_place, record = [], [], torch.nn.Module.compile, State.end_step

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda x, **options: compile_in_place(x, backend=backend, **options),
    )
    monkeypatch.setattr(State, "end_step", lambda *args: after.append(len(graphs)) or record(*args))
    flags = [
        *finetune_flags(out),
        "--checkpoint",
        trained / "pretrain/best.safetensors",
        "--batch-size",
        2,
    ]
    try:
        call(finetune, *flags, "--epochs", 4, "--compile")  # 16 steps, with 16 pairs of lengths
    finally:
        torch.compiler.reset()
    most = 11 if torch.__version__ < "2.12" else 9  # the oldest release makes more graphs
    assert after[0] >= 3 and after[7] == len(graphs) <= most, after
    assert saved(out, "finetune").tensors.keys() == saved(trained, "finetune").tensors.keys()
    monkeypatch.undo()
    call(finetune, *flags, "--epochs", 4, "--out", out / "plain")
    compiled, plain = (
        saved(run, "finetune", "last").header.progress.history[0]["loss"]
        for run in (out, out / "plain")
    )
    assert compiled == pytest.approx(plain, 1e-3)
