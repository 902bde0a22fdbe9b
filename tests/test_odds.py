"""What the codec finds in a column, and that draws keep to it even before a network has learned much."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import fit, rng
from test_codecs import encode, through

import worldmodels as wm
from worldmodels.benchmarks import odds, operations

from_arrays = wm.Transitions.from_arrays
N = 4000


def series(values, **fields):
    values = np.reshape(values, (len(values), -1))
    return from_arrays(obs=values[:-1], next_obs=values[1:], **fields)


def redrawn(model, data, times=5):
    return model.with_task(unknown="flag").sample(
        data.obs.repeat(times, axis=0), data.action.repeat(times, axis=0), rng()
    )


COLUMNS = {
    "rare loss": lambda r: np.where(r.random(N) < 0.003, r.normal(-900, 20, N), r.normal(3, 1, N)),
    "one outlier": lambda r: np.r_[r.normal(size=N // 2), 1e9, r.normal(size=N // 2)],
    "lognormal": lambda r: r.lognormal(5, 2, N),
    "negative costs": lambda r: -r.gamma(0.5, 1e-4, N),
    "growth": lambda r: np.exp(r.normal(0, 0.1, N).cumsum()),
    "heavy tails": lambda r: r.standard_t(2, N).cumsum(),
    "degrees": lambda r: r.normal(3, 10, N).cumsum() % 360,
    "rain": lambda r: r.exponential(4, N) * (r.random(N) < 0.2),
    "spikes": lambda r: r.normal(1, 0.1, N) + 500 * (r.random(N) < 0.01),
    "cents": lambda r: r.normal(20, 3, N).round(2),
    "wide counts": lambda r: r.poisson(900, N),
    "clock": lambda r: np.arange(N) / 7,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_any_column_comes_back_from_its_choices(name):
    data = series(COLUMNS[name](rng()), reward=COLUMNS[name](rng(1))[1:])
    codec = encode(data)
    error = np.abs(through(codec, data) - data.next_obs)
    assert (
        error
        <= 1e-5 * (np.abs(data.next_obs) + np.median(np.abs(data.next_obs - data.obs)) + data.obs.clip(-1e3, 1e3).std())
    ).all()
    assert codec.columns.wraps.tolist() == [name == "degrees"]


@pytest.mark.parametrize("family", ["density", "sgan"])
def test_no_draw_has_the_wrong_sign_or_falls_between_two_modes(family):
    columns = np.stack([COLUMNS[name](rng()) for name in ("lognormal", "negative costs", "rain", "rare loss")], axis=1)
    data = series(columns, reward=COLUMNS["rare loss"](rng(1))[1:])
    outcome = redrawn(fit(data, family, steps=5), data)
    assert (outcome.next_obs[:, :3] * [1, -1, 1] >= 0).all()
    for drawn in (outcome.next_obs[:, 3], outcome.reward):
        assert ((np.abs(drawn - 3) < 8) | (np.abs(drawn + 900) < 120)).all()


def test_a_mode_keeps_its_sign_beside_one_of_the_other_sign():
    reward = np.where(rng().random(N) < 0.01, rng(1).normal(-9000, 400, N), rng(2).uniform(0, 20, N))
    data = series(rng(3).normal(size=N + 1), reward=reward)
    drawn = redrawn(fit(data, "density", steps=5), data).reward
    assert ((drawn >= 0) | (drawn < -6000)).all()


def test_a_stock_that_spans_thousands_stays_known_and_inside_its_bounds():
    stock = list(itertools.accumulate(rng().integers(-150, 151, N), lambda level, flow: np.clip(level + flow, 0, 3000)))
    model = fit(series(stock), "density", steps=200)
    imagined = wm.collect(wm.LearnedTransitionVectorEnv(model, 8), 8000, seed=0)
    assert not imagined.terminated.any()
    assert 0 <= imagined.next_obs.min() < imagined.next_obs.max() <= 3000


def test_a_position_that_kept_its_sign_by_chance_may_cross_zero():
    speed = rng().uniform(0.1, 1, N)
    obs = np.c_[rng(1).uniform(1, 9, N), speed]
    assert encode(from_arrays(obs=obs, next_obs=obs + np.c_[np.sin(speed), 0 * speed])).columns.low[0] < 0


def test_one_outlier_does_not_set_the_unit():
    codec = encode(series(COLUMNS["one outlier"](rng())))
    assert codec.columns.options(0).scale[0] == pytest.approx(1, abs=0.1)
    assert codec.read(np.array([[-1.0], [1.0]]), np.zeros(2, int))[2].numbers[:, 0].diff(dim=0).item() > 1


def test_a_rare_exact_reward_comes_back_exact():
    data = series(rng().normal(size=N + 1), reward=np.where(np.arange(N) % 400 == 0, 2.5, rng(1).normal(0, 3, N)))
    assert np.mean(redrawn(fit(data, steps=5), data).reward == 2.5) == pytest.approx(1 / 400, rel=0.6)


def test_a_sum_is_kept_also_where_a_tank_runs_dry():
    obs = rng().uniform(0, 1, (N, 2))
    flow = rng(1).normal(0, 0.3, N).clip(-obs[:, 1], obs[:, 0])
    data = from_arrays(obs=obs, next_obs=obs + flow[:, None] * [-1, 1])
    drawn = redrawn(fit(data, steps=5), data, 1).next_obs
    np.testing.assert_allclose(drawn.sum(axis=1), obs.sum(axis=1), atol=1e-4)
    assert drawn.min() >= 0


def test_an_end_at_a_fixed_time_needs_no_training():
    model = fit(wm.collect(operations.deadline(100, 0.0), N, seed=0), steps=1)
    assert (
        wm.compare(None, model.with_task(unknown="flag"), operations.deadline(100, 0.0), episodes=20).imagined_length
        == 100
    )


def test_a_clock_that_drifts_by_rounding_keeps_its_tokens():
    clock = (np.arange(N) % 60 / 60).astype(np.float32)
    inputs = encode(series(clock)).inputs
    exact, drifted, between = (
        inputs.tokens(torch.from_numpy(clock[:60, None].astype(float) + shift))[0] for shift in (0, 3e-7, 0.008)
    )
    assert exact.equal(drifted)
    assert exact.all()
    assert not between.any()


def test_the_reward_agrees_with_the_stock_that_was_drawn():
    world = operations.Inventory(12, 6, 3.0, 2.37, 1.5)
    data = wm.collect(world, 10_000, seed=0)
    outcome = redrawn(fit(data, "density", steps=5), data, 1)
    sold = np.minimum(12, data.obs + data.action) - outcome.next_obs
    np.testing.assert_allclose(
        outcome.reward, 2.37 * sold - data.action - 1.5 * (data.action > 0) - 0.25 * outcome.next_obs, atol=1e-6
    )


def test_counts_share_what_is_learned_and_ids_do_not():
    data, ids = wm.collect(operations.Inventory(20, 11, 4.0, 3.0, 0.0), N, seed=0), rng().permutation(21)
    shuffled = from_arrays(obs=ids[data.obs], next_obs=ids[data.next_obs], action=data.action)
    assert [encode(each).columns.ordered.item() for each in (data, shuffled)] == [True, False]


@pytest.mark.parametrize(("count", "family"), [(200, "density"), (6000, "auto")])
def test_scattered_ids_stay_ids(count, family):
    ids = rng().choice(50_000, count, replace=False)
    path = ids[rng(1).integers(1, 3, 3 * count).cumsum() % count]
    data = from_arrays(obs=path[:-1], next_obs=path[1:], observation_space=gym.spaces.Discrete(50_000))
    assert np.isin(redrawn(fit(data, family, steps=5 if family != "auto" else None), data).next_obs, ids).all()


def test_a_new_step_size_leaves_what_was_learned_in_place():
    def walk(sizes, count):
        obs, action = rng().integers(20, 60, count), np.arange(count) % len(sizes)
        spaces = {"observation_space": gym.spaces.Discrete(100), "action_space": gym.spaces.Discrete(4)}
        return from_arrays(obs=obs, action=action, next_obs=obs + np.take(sizes, action), **spaces)

    old = walk([2, 5, 3], 1000)
    continued = fit(old + walk([2, 5, 3, -3], 120), init=fit(old, "density", steps=200), steps=1, learning_rate=1e-9)
    assert np.mean(redrawn(continued, old, 1).next_obs == old.next_obs) > 0.97


def test_a_continued_model_takes_a_new_scale_and_a_new_linear_part():
    obs = rng().normal(size=(1000, 3))
    noise = 0.05 * rng(1).normal(size=obs.shape)
    first = fit(from_arrays(obs=obs, next_obs=0.5 * obs[:, ::-1] + noise), steps=100)
    new = from_arrays(obs=100 * obs, next_obs=-50 * obs[:, ::-1] + 100 * noise)
    assert np.abs(redrawn(fit(new, init=first, steps=30), new, 1).next_obs - new.next_obs).mean() < 15


def test_a_continued_model_may_lose_a_formula():
    obs = rng().normal(size=(1000, 2))
    exact = from_arrays(obs=obs, next_obs=np.c_[obs.sum(axis=1), np.sin(obs[:, 0])])
    noisy = from_arrays(obs=obs, next_obs=exact.next_obs + rng(1).normal(0, 0.3, obs.shape))
    first = fit(exact, steps=20)
    np.testing.assert_allclose(redrawn(first, exact, 1).next_obs[:, 0], obs.sum(axis=1), atol=1e-9)
    drawn = redrawn(fit(noisy, init=first, steps=300), noisy, 1).next_obs
    assert (drawn - exact.next_obs).std(axis=0) == pytest.approx([0.3, 0.3], abs=0.06)


@pytest.mark.slow
def test_correlated_noise():
    assert odds.coupled(-0.99, 50.0, "density", seed=0)["correlation"] >= 0.98


@pytest.mark.slow
def test_an_angle_is_as_good_at_its_seam():
    result = odds.wheel(0.0, 360.0, 0.1, "density", seed=0)
    assert (result["error at the seam, over elsewhere"] < 2, result["outside"]) == (True, 0)


@pytest.mark.slow
def test_inventory_beats_counting():
    result = odds.inventory((20, 11, 4.0, 3.0, 0.0), seed=0)
    assert result["L1"] < 0.08 < result["tabular's"]
    assert result["impossible"] < 0.005
