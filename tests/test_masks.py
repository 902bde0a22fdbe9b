"""Action masks in a model, in its three faces and in planners."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import assert_same, check_both, fit, rng
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported

import worldmodels as wm
from worldmodels.families import mask_fit


class Shop(gym.Env):
    """Buy (0), sell (1) or wait (2). Selling pays 2 but needs stock, and buying costs 1 and needs room."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(3)

    def action_masks(self):
        return np.array([self.stock < 3, self.stock > 0, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = int(self.np_random.integers(4))
        return self.stock, {}

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError("illegal action")
        self.stock += (1, -1, 0)[action]
        return self.stock, (-1.0, 2.0, 0.0)[action], False, False, {}


def shop():
    return gym.wrappers.TimeLimit(Shop(), 10)


def shop_masks(stock):
    return np.stack([stock < 3, stock > 0, stock >= 0], axis=-1)


def still(obs, masks, action_space=None, **rest):
    """One-step episodes that go nowhere, each with a legal action."""
    action_space = action_space or gym.spaces.Discrete(masks.shape[1])
    rest = {"action": masks.argmax(axis=1), "next_obs": obs, "next_action_mask": masks} | rest
    return wm.Transitions.from_arrays(
        obs=obs, action_space=action_space, action_mask=masks, episode=np.arange(len(obs)), **rest
    )


@pytest.fixture(scope="module")
def table():
    return fit(wm.collect(shop(), 2000, seed=0), "tabular")


@pytest.fixture(scope="module")
def network():
    return fit(wm.collect(shop(), 2000, seed=0), "density", steps=100)


def test_taxis_masks_are_kept_to_and_learned():
    data = wm.collect("Taxi-v4", 20_000, seed=0)
    taxi, model = gym.make("Taxi-v4").unwrapped, fit(data, "tabular")
    visited = np.unique([data.obs, data.next_obs])
    assert data.action_mask[np.arange(len(data)), data.action].all()
    assert (model.action_masks(visited) == [taxi.action_mask(state) for state in visited]).all()


def test_masks_generalise_to_new_numbers_and_stay_exact_on_old_ones(monkeypatch, tmp_path):
    def rule(obs):
        return np.c_[obs[:, 0] > 1300, np.hypot(obs[:, 1], obs[:, 2]) < 0.8, obs[:, 0] <= 1300]

    monkeypatch.setattr(mask_fit, "_KEPT_BYTES", 1000)
    old, new = rng().uniform([1000, -1, -1], [2000, 1, 1], (2, 3000, 3))
    fit(still(old, rule(old)), "deterministic", steps=300).save(tmp_path / "model")
    model = wm.load_model(tmp_path / "model")
    assert len(model.masks.visits) < 300
    assert (model.action_masks(old) == rule(old)).all()
    assert (model.action_masks(new) == rule(new)).all(axis=1).mean() > 0.97
    assert model.action_masks(1e6 * (new - 1500)).any(axis=1).all()
    continued = fit(still(old[:50], rule(old[:50])), init=model, steps=1)
    assert (continued.action_masks(new) == rule(new)).all(axis=1).mean() > 0.9


def test_masks_generalise_to_new_mazes():
    draws = rng()
    boards, (row, column) = (draws.random((3000, 6, 6)) < 0.3).astype(np.uint8), draws.integers(6, size=(2, 3000))
    boards[np.arange(3000), row, column] = 2
    walls = np.pad(boards, [(0, 0), (1, 1), (1, 1)], constant_values=1)
    steps = [(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)]
    masks = np.stack([walls[np.arange(3000), row + 1 + down, column + 1 + right] != 1 for down, right in steps], axis=1)
    pictures = boards.repeat(2, axis=1).repeat(2, axis=2)
    model = fit(still(pictures[:2000], masks[:2000]), "tabular")
    assert (model.action_masks(pictures[2000:]) == masks[2000:]).all(axis=1).mean() > 0.99


def test_a_hidden_final_mask_teaches_nothing():
    masks = np.array([[True, False]] * 3)
    ends = {"next_obs": [1, 1, 0], "terminated": [1, 1, 1], "next_action_mask": np.ones((3, 2), bool)}
    model = fit(still(np.array([0, 0, 1]), masks, **ends), "tabular")
    assert (model.action_masks([0, 1]) == masks[:2]).all()


def test_a_continued_table_keeps_its_masks(table):
    more = wm.collect(shop(), 2, seed=0)
    for data in (more, dataclasses.replace(more, action_mask=None, next_action_mask=None)):
        assert (fit(data, init=table).action_masks(np.arange(4)) == shop_masks(np.arange(4))).all()


def test_each_face_offers_masks_only_if_the_real_env_did(table):
    plain = dataclasses.replace(table, masks=None)
    for model, offered in ((table, True), (plain, False)):
        env, vector = gym.make("LearnedTransition-v0", model=model), wm.LearnedTransitionVectorEnv(model, 2)
        sb3 = wm.make_sb3_env(model, 2)
        sb3.reset()
        infos = [env.reset()[1], env.step(2)[4], vector.reset()[1], vector.step([2, 2])[4]]
        infos += [sb3.unwrapped.reset_infos[0], sb3.step(np.array([2, 2]))[3][0]]
        assert {"action_mask" in info for info in infos} == {offered}
        assert {is_masking_supported(env), is_masking_supported(sb3), hasattr(vector, "action_masks")} == {offered}
    with pytest.raises(TypeError, match="no action masks"):
        plain.action_masks([0])


def test_masks_follow_the_state_in_one_env_and_in_sb3s(table):
    env = wm.LearnedTransitionEnv(table)
    check_both(env)
    assert env.action_space.sample(env.reset(options={"obs": 0})[1]["action_mask"]) != 1
    twin = copy.deepcopy(env)
    assert twin.step(0)[4]["action_mask"].tolist() == [1, 1, 1]
    assert (env.action_masks().tolist(), twin.action_masks().all()) == ([True, False, True], True)
    sb3 = wm.make_sb3_env(table, 16, seed=0, max_episode_steps=2)
    obs = sb3.reset()
    for _ in range(5):
        assert_same(masks := get_action_masks(sb3), shop_masks(obs))
        obs, _, _, infos = sb3.step(masks.argmax(axis=1))
        for state, info in zip(obs, infos, strict=True):
            assert (info["action_mask"] == shop_masks(info.get("terminal_observation", state))).all()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_collecting_from_a_learned_env_keeps_to_its_masks(table, mode):
    env = wm.LearnedTransitionVectorEnv(table, 5, autoreset_mode=mode) if mode else wm.LearnedTransitionEnv(table)
    data = wm.collect(env, 500, seed=0)
    assert_same((data.action_mask, data.next_action_mask), (shop_masks(data.obs), shop_masks(data.next_obs)))
    assert data.action_mask[np.arange(500), data.action].all()


def test_an_illegal_action_never_pays(table, network):
    for model in (table, network):
        outcome = model.sample([0, 1], [1, 1], rng())
        assert (outcome.known.tolist(), outcome.reward[0], outcome.next_obs[0]) == ([False, True], -1, 0)


def test_an_illegal_action_that_the_data_shows_does_what_it_did():
    masks = np.array([[True, False]] * 2)
    model = fit(still(np.array([0, 0]), masks, action=[0, 1], reward=[1, -10]), "tabular")
    outcome = model.sample([0], [1], rng())
    assert (outcome.known[0], outcome.reward[0]) == (True, -10)


@pytest.mark.parametrize("planner", [wm.ValueIteration, wm.MPC])
def test_planners_keep_to_masks(table, planner):
    # Unknown steps are only flagged, so selling nothing would pay each time if the mask allowed it.
    greedy = table.with_task(reward_fn=lambda obs, action, next_obs: np.array([-0.1, 1, 0])[action], unknown="flag")
    plan = planner(greedy, seed=0, **({"horizon": 2} if planner is wm.MPC else {}))
    assert plan.predict([0, 0, 3])[0].tolist() == [0, 0, 1]
    assert plan.predict(3, action_masks=[False, False, True])[0] == 2
    assert planner(table.with_task(unknown="raise"), seed=0).predict(0)[0] != 1
    for masks, message in (([True, True], "needs 3 flags"), ([False] * 3, "allows no action")):
        with pytest.raises(ValueError, match=message):
            plan.predict(0, action_masks=masks)


@pytest.mark.parametrize("planner", [wm.ValueIteration, wm.MPC])
def test_masks_of_an_action_with_parts(planner):
    space, actions = gym.spaces.MultiDiscrete([2, 3], start=[1, -1]), np.indices([2, 3]).reshape(2, -1).T
    masks = np.tile([True, False, True, True, False], (6, 1))
    data = still(np.zeros(6, int), masks, space, action=actions + space.start, reward=actions.sum(axis=1))
    assert planner(fit(data, "tabular"), seed=0).predict(0)[0].tolist() == [1, 0]


def test_maskable_ppo_trains_in_the_model_and_scores_as_in_its_own_evaluation(table):
    agent = wm.train_agent(table, MaskablePPO, steps=12_000, seed=0, progress=False)
    comparison = wm.compare(agent, table, shop(), episodes=100)  # the real shop raises on an illegal action
    own, _ = evaluate_policy(agent, shop(), n_eval_episodes=100, warn=False)
    assert comparison.unknown_steps == 0
    assert own > 6
    assert [comparison.real.mean, comparison.imagined.mean] == pytest.approx([own, own], abs=1)


def test_dyna_with_maskable_ppo_takes_no_illegal_step():
    options = {"n_steps": 2, "batch_size": 64}
    result = wm.dyna(
        MaskablePPO, shop(), real_steps=40, imagined_steps=128, algorithm_options=options, seed=0, progress=False
    )
    assert (result.model.action_masks(result.data.obs) == shop_masks(result.data.obs)).all()
