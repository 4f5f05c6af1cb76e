import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from data import Batch
from finetune import translation_loss
from model import Config, Output
from pretrain import alignment_loss, cosine, decay_groups, description_loss


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def test_eq2_by_hand():
    D_hat = torch.tensor([[3.0, 4.0], [1.0, 0.0], [1.0, 2.0]])
    assert description_loss(D_hat, torch.zeros(3, 2), [1, 2]).item() == (25 + (1 + 5) / 2) / 2


def test_the_kl_variant_by_hand():
    D, D_hat = torch.tensor([[0.25, 0.75]]).log(), torch.zeros(1, 2)
    expected = 0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5)
    assert description_loss(D_hat, D, [1], "kl").item() == pytest.approx(
        2 * expected
    )  # times C̄, which is 2


def test_eq5_by_hand():
    M, L = torch.tensor([[2.0, 0.0], [0.0, 3.0]]), torch.eye(2)
    assert alignment_loss(M, L, torch.tensor(0.5)).item() == pytest.approx(
        math.log(1 + math.exp(-2))
    )


@given(st.integers(2, 9), st.floats(0.05, 2), st.integers(0, 99))
def test_eq5_against_numpy(B, tau, seed):
    M, L = np.random.default_rng(seed).normal(size=(2, B, 6))
    sim = np.array([[m @ s / np.linalg.norm(m) / np.linalg.norm(s) for s in L] for m in M]) / tau
    expected = -sum(log_softmax(sim[j])[j] + log_softmax(sim[:, j])[j] for j in range(B)) / (2 * B)
    assert alignment_loss(
        torch.tensor(M), torch.tensor(L), torch.tensor(tau).double()
    ).item() == pytest.approx(expected, 1e-5)


def test_eq5_in_the_authors_groups_of_four():
    M, L = torch.randn(2, 10, 6, generator=torch.Generator().manual_seed(0))
    tau = torch.tensor(0.3)
    a, b, rest = (alignment_loss(M[i : i + 4], L[i : i + 4], tau) for i in (0, 4, 8))
    in_groups = pretrain.alignment_loss_in_groups
    torch.testing.assert_close(in_groups(M[:8], L[:8], tau, 4), (a + b) / 2)
    torch.testing.assert_close(in_groups(M, L, tau, 4), (4 * a + 4 * b + 2 * rest) / 10)  # on dev


@pytest.mark.parametrize("tau, used, lam", [(0.5, 0.5, 0.1), (0.5, 0.5, 0.7), (0.001, 0.01, 0.1)])
def test_eq6_by_hand(tau, used, lam):
    class Model(SimpleNamespace):
        def __call__(self, **inputs):
            D_hat = torch.tensor([[1.0], [3**0.5]]).expand(2, 768)
            return Output(D_hat, None, torch.eye(2)[:, None], torch.ones(2, 1))

    def psi_te(SL, mask):
        return torch.eye(2).flip(0)[:, None]

    model = Model(log_tau=torch.tensor(tau).log(), config=Config())
    tokenizer = SimpleNamespace(encode_batch=lambda texts: (None, torch.ones(2, 1)))
    mmlp = pretrain.MMLP(model, psi_te, tokenizer, pretrain.Options(lam=lam))
    loss = mmlp(Batch(None, [1, 1], torch.zeros(2, 768), ["a", "b"]))[0]["loss"]
    assert loss.item() == pytest.approx(math.log(1 + math.exp(1 / used)) + lam * 2, 1e-5)


@given(st.floats(0, 0.9), st.integers(0, 99))
def test_eq7_against_numpy(smoothing, seed):
    logits, labels = (
        np.random.default_rng(seed).normal(size=(2, 3, 5)),
        np.array([[4, 0, 2], [1, -100, -100]]),
    )
    rows = [(log_softmax(logits[b, u]), labels[b, u]) for b, u in np.argwhere(labels >= 0)]
    expected = -np.mean(
        [(1 - smoothing) * log_p[label] + smoothing * log_p.mean() for log_p, label in rows]
    )
    assert translation_loss(
        torch.tensor(logits), torch.tensor(labels), smoothing
    ).item() == pytest.approx(expected, 1e-5)


def test_the_cosine_runs_from_lr_to_1e_8():
    assert [cosine(step, 100, 1e-4) for step in (0, 50, 100)] == pytest.approx(
        [1e-4, (1e-4 + 1e-8) / 2, 1e-8]
    )


def test_adamw_equals_the_plain_one_and_spares_biases_and_norms():
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).to(
        memory_format=torch.channels_last
    )
    plain = [weight.detach().contiguous().clone() for weight in net.parameters()]
    groups = [{"params": plain[:1], "weight_decay": 0.2}, {"params": plain[1:], "weight_decay": 0}]
    optimizers = (
        torch.optim.AdamW(decay_groups(net, 0.2), 0.1, (0.9, 0.98), 1e-9, fused=True),
        torch.optim.AdamW(groups, 0.1, (0.9, 0.98), 1e-9, foreach=False),
    )
    for _ in range(3):
        for ours, theirs in zip(net.parameters(), plain, strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.contiguous().clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([weight.detach() for weight in net.parameters()], plain)
