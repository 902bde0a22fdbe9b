"""Default fits against known answers. The benchmarks do the same on more rows and seeds."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import fit, rng

import worldmodels as wm
from worldmodels.benchmarks import fidelity, trust

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("row", "family", "limit"),
    [
        ("1d-10-vector", "sgan", 0.03),
        ("1d-10-vector", "gp-wgan", 0.06),
        ("backgrounds-russell-norvig", "sgan", 0.06),
        ("backgrounds-russell-norvig", "density", 0.04),
    ],
)
def test_grid_probabilities(row, family, limit):
    result = fidelity.measure(row, family, 0, None, 5000)
    assert result["l1"] < limit
    assert result["validity"] == 1


def test_a_three_percent_outcome_survives_sgan():
    assert fidelity.measure("other-rare", "sgan", 0, 40_000, 5000)["rare_kept"] == pytest.approx(1, abs=0.15)


def test_the_deterministic_net_hedges_and_delivers_only_the_likeliest_move():
    result = fidelity.measure("1d-5-vector", "deterministic", 0, 5000, 100)
    assert result["l1"] == pytest.approx(2 / 3)
    assert (result["validity"], result["raw_validity"]) == (1, 0)


def test_the_shipped_checkpoint():
    from worldmodels.simulation.shipped import CHECKPOINT

    report = wm.evaluate(gym.make("SGANGrid2DLearned-v0").unwrapped.model, "SGANGrid2D-v0")
    assert (report.family, report.validity) == ("sgan", 1)
    assert report.joint_l1 < 0.04
    assert CHECKPOINT.stat().st_size < 1_000_000


@pytest.mark.parametrize("family", ["density", "sgan"])
def test_separated_modes_keep_their_shares_and_spreads(family):
    result = trust.jumps(3, 2, family, seed=0)
    assert result["share error"] < 0.04
    assert result["spread error"] < 0.25
    assert result["between modes"] < 0.01


def test_density_invents_no_noise_on_cartpole():
    model, held_out = fit(wm.collect("CartPole-v1", 10_000, seed=0)), wm.collect("CartPole-v1", 2000, seed=1)
    outcome = model.with_task(unknown="flag").sample(held_out.obs, held_out.action, rng())
    assert np.sqrt(np.mean(np.square(outcome.next_obs - held_out.next_obs))) < 0.001
    assert np.mean(outcome.terminated == held_out.terminated) > 0.99


def test_two_things_that_move_at_once_both_stay_on_the_grid():
    source, cells = rng(), np.arange(36)
    places = source.integers(0, 6, (20_000, 2, 2))
    moved = (places + source.integers(-1, 2, places.shape)).clip(0, 5)

    def draw(at):
        return (cells[:, None] == (6 * at[..., 0] + at[..., 1])[:, None]).reshape(-1, 6, 6, 2)

    model = fit(wm.Transitions.from_arrays(obs=draw(places), next_obs=draw(moved)), "density", steps=700)
    drawn = model.sample(draw(places[:2000]), np.zeros(2000, int), rng()).next_obs
    assert not model.dynamics.codec.moves.single
    assert (drawn.sum(axis=(1, 2)) == 1).all(axis=1).mean() > 0.995


def test_the_main_job_on_an_env_that_is_not_ours():
    assert trust.agent("FrozenLake-v1", 100_000, "sgan", seed=0)["real return"] > 0.65
