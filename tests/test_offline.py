"""An agent keeps to what the data can vouch for, or seeks out what it cannot."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import fit, rng

import worldmodels as wm
from worldmodels.benchmarks.control import real_return
from worldmodels.control.cloning import is_log_good
from worldmodels.control.disagreement import Disagreement
from worldmodels.control.uncertainty import CutOff, CutOffRollout, curious

HANGING, FAST_AT_THE_TOP = np.float32([[-1, 0, 0]]), np.float32([[1, 0, 7]])


@pytest.fixture(scope="module")
def swings():
    """A model of a pendulum that never left the bottom, and the networks that vouch for its steps."""
    env = gym.make("Pendulum-v1")
    states = rng().uniform([2.5, -2], [3.8, 2], (1500, 2))
    obs = np.float32(np.c_[np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]])
    action, steps = rng(1).uniform(-2, 2, (1500, 1)).astype(np.float32), []
    for state, torque in zip(states, action, strict=True):
        env.unwrapped.state = state
        steps.append(env.unwrapped.step(torque)[:2])
    next_obs, reward = map(np.array, zip(*steps, strict=True))
    data = wm.Transitions.from_arrays(obs=obs, action=action, reward=reward, next_obs=next_obs, time_limit=200)
    model = fit(data, steps=300)
    disagreement = Disagreement()
    disagreement.learn(model, obs, action, next_obs, updates=300, seed=0)
    assert disagreement.doubtful(obs, action).mean() < 0.01
    return model.with_task(unknown="flag"), disagreement


@pytest.mark.parametrize("hazard", [0, 1])
def test_a_doubtful_step_goes_nowhere_and_is_the_last(swings, hazard):
    model, disagreement = swings
    starts, torque = np.r_[HANGING, FAST_AT_THE_TOP], np.ones((2, 1), np.float32)
    assert disagreement.doubtful(starts, torque).tolist() == [False, True]
    rollout = CutOffRollout(model, 2, CutOff(-77.0, hazard, disagreement), start_fn=lambda *_: starts.copy())
    rollout.reset(rng())
    outcome, truncated = rollout.step(torque, rng())
    assert (outcome.next_obs == starts).all(axis=1).tolist() == truncated.tolist() == [False, True]
    assert outcome.terminated.tolist() == [False, bool(hazard)]
    assert outcome.reward == pytest.approx([-(np.pi**2), -77], abs=1)


def test_curiosity_pays_for_steps_with_no_data(swings):
    usual, new = curious(swings[0]).sample(np.r_[HANGING, FAST_AT_THE_TOP], np.ones((2, 1), np.float32), rng()).reward
    assert new > 3 * usual


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] + 0.05 * obs[1] > 0)


@pytest.mark.parametrize(("policy", "is_good"), [(balance, True), (None, False)])
def test_an_agent_starts_from_the_logged_behaviour_only_if_that_is_good(policy, is_good):
    noise, env = rng(), gym.make("CartPole-v1", max_episode_steps=200)
    logger = policy and (lambda obs: policy(obs) if noise.random() < 0.6 else int(noise.integers(2)))
    model = fit(wm.collect(env, 3000, policy=logger, seed=0), steps=400)
    assert is_log_good(model, seed=0) == is_good
    agent = wm.train_agent(model, steps=128, seed=0, options={"n_steps": 2, "batch_size": 128}, progress=False)
    assert (real_return(agent, "CartPole-v1", seed=0) > 150) == is_good
