import math

import numpy as np
import pytest
import torch
from helpers import rng
from scipy import stats
from torch import tensor

from worldmodels import scores
from worldmodels.nets import losses
from worldmodels.nets.samplers import priority_sample

REAL, FAKE = tensor([[3.0, 4.0], [1.0, 0.0], [2.0, 2.0]]), tensor([[0.0, 0.0], [0.0, 0.0], [2.0, 2.0]])
MIX, EVEN = tensor([0.5, 0.25, 0.5]), torch.ones(3)


def half_square(x):  # its gradient is x
    return 0.5 * x.square().sum(dim=1)


def test_sgan_critic_loss():
    # Pair 1: |(1.5, 2) - (0.6, 0.8)|² = 2.25 at length 5. Pair 2: (0.25 - 1)² at length 1. Pair 3 drops out.
    assert losses.sgan_critic_loss(half_square, REAL, FAKE, MIX, EVEN).item() == pytest.approx((5 * 2.25 + 0.5625) / 6)


def test_sgan_critic_loss_is_zero_where_nothing_differs():
    assert losses.sgan_critic_loss(half_square, REAL, REAL, MIX, EVEN).item() == 0


def test_gp_wgan_critic_loss():
    gaps, penalties = -12.5 - 0.5 + 0, 1.5**2 + 0.75**2 + (math.sqrt(8) - 1) ** 2
    loss = losses.gp_wgan_critic_loss(half_square, REAL, FAKE, MIX, EVEN, penalty=10)
    assert loss.item() == pytest.approx((gaps + 10 * penalties) / 3)


def test_generator_loss_and_squared_error():
    odds = tensor([[0.25, 0.75]])
    assert losses.generator_loss(tensor([[4.0, -4.0]]), odds).item() == 2
    assert losses.squared_error(torch.eye(2)[None], odds, tensor([[1.0, 0.0]])).item() == 2 * 0.75**2


def test_noise_loss():
    noise = torch.zeros(2, 4, requires_grad=True)
    assert losses.noise_loss(3 * noise, noise).item() == pytest.approx(-math.log(1 + 6 / 2))


def test_mixture_density_leaves_out_masked_columns():
    mean, log_scale = tensor([[[0.0, 9.0], [2.0, 9.0]]]), tensor([[[0.0, 0.0], [math.log(2), 0.0]]])
    value = losses.mixture_log_density(tensor([[0.25, 0.75]]).log(), -mean, log_scale, tensor([[1.0, 0.0]]), 0)
    assert value.exp().item() == pytest.approx((0.25 + 0.75 * math.exp(-0.5) / 2) / math.sqrt(2 * math.pi))


def test_the_copula_is_the_joint_density_over_the_marginals():
    correlation, z = tensor([[1.0, 0.9, 0.5], [0.9, 1, 0.4], [0.5, 0.4, 1]]), tensor([[[0.3, -0.2, 1.0]]])
    for mask, kept in ((None, [0, 1, 2]), (tensor([[1.0, 0, 1]]), [0, 2])):
        joint = stats.multivariate_normal(cov=correlation[kept][:, kept]).logpdf(z[0, 0, kept])
        copula = losses.gaussian_copula(z, torch.linalg.cholesky(correlation), mask).item()
        assert copula == pytest.approx(joint - stats.norm.logpdf(z[0, 0, kept]).sum(), abs=1e-4)


def test_branch_energy():
    coin = tensor([[[0.0], [1.0]]]), tensor([[0.5, 0.5]])
    assert losses.energy_score(coin, coin, tensor([[0.0]])).item() == 0.25


def test_priority_sampling_is_unbiased_and_exact_where_it_can_be():
    generator, weights = torch.Generator().manual_seed(0), tensor([[0.6, 0.2, 0.1, 0.07, 0.03]])
    kept, thinned = priority_sample(weights.expand(100_000, 5), 3, generator)
    assert torch.zeros(100_000, 5).scatter_add(1, kept, thinned).mean(dim=0) == pytest.approx(weights[0], abs=0.003)
    kept, thinned = priority_sample(tensor([[0.0, 1.0, 0.0], [0.25, 0.0, 0.75]]), 2, generator)
    assert (kept.tolist(), thinned.tolist()) == ([[1, 1], [2, 0]], [[1, 0], [0.75, 0.25]])


def test_l1_distance():
    assert scores.l1_distance({"a": 3, "b": 1}, {"a": 0.5, "c": 0.5}) == 1
    assert scores.l1_distance({}, {"a": 1}) == 2


def test_energy_score_prefers_the_true_spread():
    real, noise = rng(1).standard_normal((20_000, 1)), rng(2).standard_normal((20_000, 8, 1))
    narrow, right, wide = (scores.energy_score(spread * noise, real).mean() for spread in (0.5, 1, 2))
    assert right == pytest.approx(1 / math.sqrt(math.pi), abs=0.01)
    assert right < min(narrow, wide)


def test_ranks_are_uniform_only_for_the_right_odds():
    real, jitter = rng(1).random((5000, 1)) < 0.3, rng(2).random((5000, 1))
    right, wrong = (scores.rank_of_truth(rng(3).random((5000, 20, 1)) < p, real, jitter) for p in (0.3, 0.6))
    assert scores.distance_from_uniform(right) < 0.03 < 0.2 < scores.distance_from_uniform(wrong)


def test_confidence_interval():
    assert scores.estimate_mean(np.array([1.0, 2.0, 3.0])) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)
