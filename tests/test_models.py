"""What every model promises, whatever its accuracy."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import FAMILIES, assert_same, fit, rng, share

import worldmodels as wm
from worldmodels.families import examples
from worldmodels.model.world_model import UnknownStateError
from worldmodels.nets import losses
from worldmodels.nets.generator import Generator

from_arrays = wm.Transitions.from_arrays
N = 10_000
ZEROS = np.zeros(N, int)


def from_origin(next_obs, **fields):
    spaces = {"observation_space": gym.spaces.Discrete(4), "action_space": gym.spaces.Discrete(2)}
    return from_arrays(obs=[0] * len(next_obs), next_obs=next_obs, **spaces, **fields)


def test_a_table_samples_whole_rows_at_their_observed_rate():
    ends = [False] * 80 + [True] * 20
    model = fit(from_origin([1] * 80 + [2] * 20, reward=np.multiply(ends, 5), terminated=ends), "tabular")
    outcome = model.sample(ZEROS, ZEROS, rng())
    assert np.mean(outcome.next_obs == 1) == share(0.8, N)
    assert (outcome.terminated == (outcome.next_obs == 2)).all()
    assert (outcome.reward == 5 * outcome.terminated).all()
    assert np.exp(model.log_prob([0, 0, 0, 1], [0] * 4, [1, 2, 3, 1])) == pytest.approx([0.8, 0.2, 0, 0])


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("kind", ["columns", "many columns", "busy grid", "one move"])
def test_density_samples_at_the_rates_that_it_states(kind, members):
    """Between them these take the enumerated table, the runtime and both walks over a grid."""
    if kind == "one move":
        data = wm.collect(
            gym.make("SGANGrid2DRandomBackground-v0", dynamics="uniform", controlled=False, max_episode_steps=1),
            300,
            seed=0,
        )
    else:
        shape, count = {"columns": ((2,), 500), "many columns": ((3,), 60), "busy grid": ((2, 3), 60)}[kind]
        frames = rng().integers(0, 2 if kind == "busy grid" else 3, (count + 1, *shape))
        data = from_arrays(obs=frames[:-1], next_obs=frames[1:])
    model = fit(data, "density", steps=20, members=members)
    drawn = model.sample(data.obs[:1].repeat(N, axis=0), ZEROS, rng()).next_obs
    outcomes, counts = np.unique(drawn, axis=0, return_counts=True)
    stated = np.exp(model.log_prob(data.obs[:1].repeat(len(outcomes), axis=0), ZEROS[: len(outcomes)], outcomes))
    assert len(outcomes) > 1
    assert 0.98 < stated.sum() < 1.0001
    assert all(count / N == share(p, N) for count, p in zip(counts, stated, strict=True) if p > 0.005)


def test_a_density_over_reals_is_in_their_units_and_matches_the_draws():
    values = 100 * rng().normal(size=(1001, 1))
    model = fit(from_arrays(obs=values[:-1], next_obs=values[1:]), "density", steps=50)
    line = np.arange(-1000.0, 1000)[:, None] + 0.5
    density = np.exp(model.log_prob(0 * line, ZEROS[:2000], line))
    assert density.sum() == pytest.approx(1, abs=0.005)
    assert np.mean(model.sample(np.zeros((N, 1)), ZEROS, rng()).next_obs < 50) == share(density[:1050].sum(), N)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("reward", "expected"), [([-3, 1], (-3, False)), ([2, 1], (0, True))])
def test_ignorance_shows_and_never_pays(family, reward, expected):
    model = fit(from_origin([1, 2] * 20, reward=reward * 20), family, **({} if family == "tabular" else {"steps": 5}))
    outcome = model.sample([0, 0, 3], [0, 1, 0], rng())  # seen; an action never tried; a state never seen
    assert outcome.known.tolist() == [True, False, False]
    assert outcome.next_obs[1:].tolist() == [0, 3]
    assert set(zip(outcome.reward[1:], outcome.terminated[1:], strict=True)) == {expected}
    with pytest.raises(UnknownStateError, match="row 1"):
        model.with_task(unknown="raise").sample([0, 0], [0, 1], rng())


def test_a_new_task_of_costs_does_not_let_ignorance_end_it_for_free():
    model = fit(from_origin([1, 2], reward=[1, 1]), "tabular").with_task(
        reward_fn=lambda obs, action, next_obs: -next_obs, termination_fn=lambda obs, action, next_obs: next_obs >= 0
    )
    outcome = model.sample([0, 3], [0, 0], rng())
    assert (outcome.reward.tolist(), outcome.terminated.tolist()) == ([-outcome.next_obs[0], -3], [True, False])
    with pytest.raises(ValueError, match="files hold no code"):
        model.save("unused")
    with pytest.raises(ValueError, match=r"must return shape \(2,\)"):
        model.with_task(reward_fn=lambda *step: 1.0).sample([0, 0], [0, 0], rng())


def test_far_states_and_gaps_are_flagged_and_real_steps_are_not(quick_model):
    model, held_out = quick_model("Pendulum-v1", "density"), wm.collect("Pendulum-v1", 5000, seed=9)
    assert model.sample(held_out.obs, held_out.action, rng()).known.mean() > 0.999
    far = model.with_task(unknown="flag").sample([[1, 0, 1e30], [9, 0, 0]], [[2.0], [2.0]], rng())
    assert not far.known.any()
    assert all(map(model.observation_space.contains, far.next_obs))

    corners = rng().choice([-1, 1], (1000, 1)) + rng(1).normal(0, 0.05, (1000, 2))
    model = fit(from_arrays(obs=corners, next_obs=-corners), "density", steps=2)
    assert model.sample([[1, 1], [1, -1]], [0, 0], rng()).known.tolist() == [True, False]


def test_an_unseen_tile_or_a_second_agent_is_flagged(quick_model):
    model = quick_model("SGANGrid2D-v0", "sgan")
    obs = model.sample_starts(3, rng())
    obs[1, 0, 0], obs[2, :4, :4] = 0.3, 1
    assert model.sample(obs, [0, 0, 0], rng()).known.tolist() == [True, False, False]


def test_a_truncation_is_not_learned_as_a_termination(quick_model):
    data = wm.collect("Pendulum-v1", 400, seed=0)
    assert data.truncated.any()
    assert not quick_model("Pendulum-v1", "sgan").sample(data.obs, data.action, rng()).terminated.any()


@pytest.mark.parametrize("family", ["sgan", "density"])
def test_a_seed_fixes_the_model_and_global_state_is_left_alone(family):
    def global_state():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),  # noqa: NPY002
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    data = wm.collect("CartPole-v1", 300, seed=0)
    torch.set_num_threads(2)
    before = global_state()
    first, again = (fit(data, family, steps=10) for _ in range(2))
    wm.compare(wm.train_agent(first, steps=1, options={"n_steps": 8}, progress=False), first, "CartPole-v1", episodes=2)
    after = global_state()
    torch.set_num_threads(1)
    assert after == before
    assert_same(*(tuple(model.sample(data.obs, data.action, rng())) for model in (first, again)))


def test_auto_counts_where_it_can_and_says_why(capsys):
    assert wm.fit(wm.collect("SGANGrid1D-v0", 2000, seed=0)).family == "tabular"
    assert "fit chose 'tabular': a table foresaw 100.00%" in capsys.readouterr().err
    assert "continuous" in fit(wm.collect("CartPole-v1", 300, seed=0), steps=2).reason
    fences = wm.collect(gym.make("SGANGrid2DRandomBackground-v0", max_episode_steps=3), 300, seed=0)
    assert fit(fences, steps=2).family == "density"


def test_auto_never_ignores_the_options_of_a_network():
    assert fit(wm.collect("SGANGrid1D-v0", 2000, seed=0), steps=2).family == "density"
    assert fit(wm.collect("SGANGrid1D-v0", 2000, seed=0), steps=None).family == "tabular"


def test_absurd_counts_are_refused_at_once(quick_model):
    model = quick_model("FrozenLake-v1", "tabular")
    with pytest.raises(ValueError, match=r"draws.*at most 1,000,000"):
        wm.evaluate(model, "FrozenLake-v1", draws=10**10)
    with pytest.raises(ValueError, match=r"draws.*at most 1,000,000"):
        wm.ValueIteration(model, draws=10**10)
    with pytest.raises(ValueError, match=r"plans.*at most"):
        wm.MPC(model, plans=10**10)


def test_init_keeps_what_was_learned_and_takes_new_tiles_and_rewards():
    plain = gym.make("SGANGrid2D-v0", controlled=False, max_episode_steps=1)
    first = fit(wm.collect(plain, 10_000, seed=0), "density", steps=200)
    walled = wm.collect(gym.make("SGANGrid2DObstacle-v0", controlled=False, max_episode_steps=1), 3000, seed=0)
    data = wm.collect(plain, 1000, seed=1) + from_arrays(
        obs=walled.obs, next_obs=walled.next_obs, reward=[7] * 3000, observation_space=walled.observation_space
    )
    assert wm.evaluate(fit(data, init=first, steps=1, learning_rate=1e-9), plain, draws=2000).l1 < 0.12
    outcome = fit(data, init=first, steps=100).sample(walled.obs, walled.action, rng())
    assert outcome.known.all()
    assert np.mean(outcome.reward == 7) > 0.98
    assert (outcome.next_obs[:, 10, 10] == 0.5).all()


def test_init_adds_to_a_table():
    model = fit(from_origin([2] * 30), init=fit(from_origin([1] * 10), "tabular"))
    assert np.exp(model.log_prob([0], [0], [1])) == pytest.approx(0.25)


def fail_after(monkeypatch, module, name, calls, failure):
    original, count = getattr(module, name), iter(range(10**9))
    monkeypatch.setattr(
        module, name, lambda *a, **k: original(*a, **k) if next(count) < calls else failure(original(*a, **k))
    )


def test_ctrl_c_keeps_the_model_so_far(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    data = from_origin([1] * 900 + [2] * 100)
    fail_after(
        monkeypatch, Generator, "log_prob", 200, lambda value: interrupt(value) if value.requires_grad else value
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(data, "density")
    assert np.exp(caught.value.partial.log_prob([0], [0], [1])) == pytest.approx(0.9, abs=0.03)


def test_divergence_keeps_the_best_checkpoint_or_raises(monkeypatch):
    data = from_origin([1] * 900 + [2] * 100)
    fail_after(monkeypatch, losses, "generator_loss", 150, lambda loss: loss * np.nan)
    with pytest.warns(UserWarning, match="diverged"):
        model = fit(data, "sgan", steps=400)
    assert np.mean(model.sample(ZEROS, ZEROS, rng()).next_obs == 1) == pytest.approx(0.9, abs=0.1)
    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        fit(data, "sgan", steps=400)


def test_sgan_never_consults_a_likelihood(monkeypatch):
    fail_after(monkeypatch, Generator, "log_prob", 0, pytest.fail)
    assert fit(from_origin([1, 2] * 50), "sgan", steps=10).family == "sgan"


def test_a_world_in_which_nothing_changes():
    still = np.ones((100, 4, 4), np.uint8)
    assert_same(fit(from_arrays(obs=still, next_obs=still), "sgan").sample(still, ZEROS[:100], rng()).next_obs, still)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gan"}, "Unknown model family 'gan'.*sgan, gp-wgan"),
        ({"model": "sgan", "epochs": 3}, "Unknown option 'epochs'.*steps, batch_size"),
        ({"model": "tabular", "steps": 3}, "Unknown option 'steps'"),
        ({"model": "density", "branches": 3}, "Unknown option 'branches' for 'density'"),
        ({"model": "deterministic", "components": 3}, "Unknown option 'components'"),
        ({"model": "sgan", "recipe": "paper", "width": 8}, "Unknown option 'width' for 'sgan' with recipe='paper'"),
        ({"model": "sgan", "steps": 0}, "steps must be a positive whole number"),
        ({"model": "sgan", "device": "tpu"}, "device 'tpu'"),
        ({"model": "density", "recipe": "paper"}, "no density model"),
        ({"model": "tabular"}, "continuous.*DiscretizeObservation"),
    ],
)
def test_bad_requests_name_the_remedy(arguments, message):
    with pytest.raises(ValueError, match=message):
        wm.fit(wm.collect("CartPole-v1", 200, seed=0), **arguments)


def test_bad_data_and_bad_batches(quick_model):
    with pytest.raises(ValueError, match="empty"):
        wm.fit(wm.collect("CartPole-v1", 5)[:0])
    model = quick_model("FrozenLake-v1", "sgan")
    with pytest.raises(ValueError, match="action 4 is outside Discrete"):
        model.sample([0], [4], rng())
    with pytest.raises(ValueError, match="same number of rows"):
        model.sample([0, 1], [0], rng())
    with pytest.raises(TypeError, match="no likelihood"):
        model.log_prob([0], [0], [0])


def test_real_columns_start_from_their_linear_part():
    obs = rng().normal(size=(2000, 10))
    data = from_arrays(obs=obs, next_obs=obs @ rng(1).normal(size=(10, 10)))
    drawn = fit(data, "density", steps=100).sample(data.obs, data.action, rng()).next_obs
    assert np.square(drawn - data.next_obs).mean() < 0.05 * data.next_obs.var()


def test_rows_that_stop_at_a_bound_do_not_bend_the_linear_part():
    obs = rng().normal(size=(3000, 2)).clip(-3, 1)
    next_obs = np.c_[(obs[:, 0] + 0.5 * obs[:, 1] + 0.5).clip(max=1), obs[:, 1]]
    data = from_arrays(obs=obs, next_obs=next_obs, observation_space=gym.spaces.Box(-9, 1, (2,), float))
    dynamics = fit(data, "density", steps=1).dynamics
    slopes = dynamics.weights["members.0.mixture.linear.weight"][0] / dynamics.codec.inputs.scale
    assert slopes[:2] * dynamics.codec.columns.options(0).scale[0] == pytest.approx([0, 0.5], abs=0.02)


def test_a_continued_fit_is_judged_on_rows_that_it_has_not_trained_on(monkeypatch):
    masks, original = [], examples.held_out_rows
    monkeypatch.setattr(
        examples, "held_out_rows", lambda *given, **named: masks.append(original(*given, **named)) or masks[-1]
    )
    old, new = (wm.collect("Pendulum-v1", 200, seed=seed) for seed in (0, 1))
    wm.fit(old + new, init=fit(old, steps=1), steps=1, seed=5, progress=False)
    assert masks[0].any()
    assert_same(masks[1][:200], masks[0])


def test_a_flag_that_seldom_changes_stays_put_before_any_training():
    states = np.c_[rng().normal(size=2001), np.arange(2001) // 100 % 2]
    data = from_arrays(obs=states[:-1], next_obs=states[1:])
    drawn = fit(data, "density", steps=1).sample(data.obs, data.action, rng()).next_obs
    assert np.mean(drawn[:, 1] != data.obs[:, 1]) < 0.03
