"""In fp32, rounding never fails a right plugin, and never excuses a wrong one."""

import pytest
import torch
import torch.nn.functional as F

from archzoo_conformance import tolerance
from archzoo_conformance.checks import kernels
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.scenarios import Tokens
from wrong_plugins import rebuilt

TOKENS = Tokens((0,))


class Amplifying(Oracle):
    """Three matrices, and one logit that is a large multiple of the result's sum."""

    def __init__(self, seed, has_fp64):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.x, self.offset = torch.randn(1, 64, generator=generator), 0
        self.matrices, self.has_fp64 = torch.randn(3, 64, 64, generator=generator) / 8, has_fp64
        self.offset = self.summed_in(torch.arange(64)).round()

    def _pass(self, tokens, dtype, recorder=None):
        if dtype == torch.float64 and not self.has_fp64:
            raise RuntimeError("float is not double")
        return self.summed_in(torch.arange(64), dtype)

    def summed_in(self, order, dtype=torch.float32):
        h = self.x.to(dtype)
        for matrix in self.matrices.to(dtype):
            h = F.linear(h[:, order], matrix[:, order])
        return 125 * h.double().sum(1, keepdim=True) - self.offset


@pytest.mark.parametrize("has_fp64", [True, False])
@pytest.mark.sample("True")
def test_amplified_rounding_passes_and_a_fault_beside_it_fails(has_fp64, monkeypatch):
    def failures(fault):
        ours = ((o.summed_in(order) + fault, o) for o in oracles)
        return sum(not tolerance.judge([x], o, [TOKENS], torch.float32)[1].holds for x, o in ours)

    oracles = [Amplifying(seed, has_fp64) for seed in range(200)]
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    blamed = failures(0)
    assert blamed <= 8 and failures(5e-3) == 200
    monkeypatch.setattr(tolerance, "_gap_of_reruns", lambda *_: 0)
    assert failures(0) > 4 * max(blamed, 2)  # one draw of the reference's error is too few


class NearATie(Amplifying):
    """Some passes of every three choose an expert that moves the logit a little."""

    passes = flips = 0

    def _pass(self, *arguments):
        self.passes += 1
        return super()._pass(*arguments) / 1e3 + 6e-3 * ((self.passes + 1) % 3 < self.flips)


@pytest.mark.parametrize("flips", [1, 2])
def test_a_tie_in_a_rerun_widens_no_bound(flips):
    oracle = NearATie(0, has_fp64=False)
    oracle.flips = flips
    verdict = tolerance.judge([oracle.logits(TOKENS) + 2e-4], oracle, [TOKENS], torch.float32)[1]
    assert not verdict.holds and verdict.bound == tolerance.FP32_BOUND and oracle.passes > 8


def unscaled(model, config):
    model.embed.scale = 2.0


def test_a_reference_that_rounding_moves_far_proves_nothing(family, results, monkeypatch):
    right = tolerance.rounded
    monkeypatch.setattr(tolerance, "rounded", lambda *args: right(*args) + 10)
    (found,) = results(rebuilt(family("mistral"), unscaled), "prefill")
    assert found.status == "skipped" and "too much to judge" in found.reason


def test_nor_does_it_for_a_checkpoint_with_experts(checkpoint, command, monkeypatch):
    folder, right = checkpoint(model_type="mixtral"), tolerance.rounded
    monkeypatch.setattr(tolerance, "rounded", lambda *args: right(*args) + 10)
    words = "check", folder, "--tokens", 6, "--device", "cpu", "--dtype", "float32"
    assert command(*words).status == 0
    other = checkpoint("other", "mixtral", edit=lambda model: model.lm_head.weight.mul_(1.1))
    ran = command(*words, "--reference", other)
    assert ran.status == 2 and "too much to judge" in ran.err


def kernel_errors(rows, errors, is_scores=True):
    """Each row is a call of its own, as in decoding."""
    theirs = torch.tensor(rows, dtype=torch.float64)[:, None]
    ours = theirs + torch.tensor(errors, dtype=torch.float64)[:, None]
    calls = ([kernels._Call("indexer", x, is_scores) for x in side] for side in (ours, theirs))
    return [error for error, _ in kernels._errors(*calls)]


def test_a_row_of_scores_whose_terms_cancel_is_judged_by_the_other_rows():
    rows, errors = [[3, 4], [0, 5], [-0.002, 0]], [[0, 0], [0, 0], [1e-6, 0]]
    assert kernel_errors(rows, errors) == pytest.approx([0, 0, 2e-7], rel=0.01)
    assert kernel_errors(rows, errors, is_scores=False) == pytest.approx([0, 0, 5e-4], rel=0.01)


@pytest.mark.parametrize("huge", [-torch.inf, -1e30, -1e4, 1e9, torch.inf])
def test_a_forced_or_banned_key_hides_no_error_in_the_other_scores(huge):
    rows = [[3, 4, huge], [0, 5, huge], [4, 3, 0]]
    errors = [[0, 0, 0], [0.05, 0, 0], [0.05, 0, 0]]
    assert kernel_errors(rows, errors) == pytest.approx([0, 0.01, 0.01], rel=0.01)
