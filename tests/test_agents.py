"""`train_agent` under any units, spaces and SB3 class."""

import base64
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import fit, rng
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import worldmodels as wm
from worldmodels.control.agent_files import load_agent
from worldmodels.control.agents import AgentTrainer
from worldmodels.data import batches
from worldmodels.data.policies import random_actions
from worldmodels.data.spaces import single

STATES = np.float32([[-1], [1]])


def train(model, algorithm=PPO, steps=128, seed=0, **options):
    if algorithm in (PPO, RecurrentPPO) and steps == 128:
        options = {"n_steps": 2, "batch_size": 128} | options
    return wm.train_agent(model, algorithm, steps=steps, seed=seed, options=options, progress=False)


class Dial(gym.Env):
    """Shows -1 or 1, and pays best for an action of half that. Each of the three is in units (scale, offset)."""

    def __init__(self, obs=(1, 0), action=(1, 0), reward=(1, 0)):
        self.obs, self.action, self.reward = obs, action, reward
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Box(action[1] - action[0], action[1] + action[0], (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown(STATES[self.np_random.integers(2)]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, True, {}

    def shown(self, state):
        return self.obs[0] * state + self.obs[1]

    def pay(self, obs, action, next_obs):
        miss = (action - self.action[1]) / self.action[0] - 0.5 * (obs - self.obs[1]) / self.obs[0]
        return -self.reward[0] * np.abs(miss[:, 0]) + self.reward[1]

    def model(self):
        data = wm.collect(self, 500, seed=0)
        return fit(data, "deterministic", steps=1).with_task(reward_fn=self.pay, unknown="flag")

    def choices(self, agent):
        return (agent.predict(self.shown(STATES), deterministic=True)[0][:, 0] - self.action[1]) / self.action[0]


@pytest.mark.parametrize(
    ("algorithm", "steps", "options"),
    [(PPO, 20_000, {}), (PPO, 20_000, {"use_sde": False}), (SAC, 8000, {"batch_size": 64})],
)
def test_agents_learn_in_any_units_and_keep_the_real_spaces(algorithm, steps, options, tmp_path):
    env = Dial(obs=(1000, 5000), action=(15, 75), reward=(1e-4, -0.01))
    agent = train(env.model(), algorithm, steps, gamma=0.0, **options)
    assert type(agent) is algorithm
    assert env.choices(agent) == pytest.approx([-0.5, 0.5], abs=0.15)
    agent.save(tmp_path / "agent.zip")
    loaded = algorithm.load(tmp_path / "agent.zip", env=env)
    assert (env.choices(loaded) == env.choices(agent)).all()
    assert 0.02 < wm.collect(env, 200, policy=loaded, seed=0).action.std() / 15 < 1
    loaded.learn(1)


def test_a_second_round_starts_from_the_policy_that_the_first_left():
    env = Dial(action=(0.01, 3))
    model = env.model()
    trainer = AgentTrainer(PPO, env, model.experience.action_range, {"learning_rate": 0.0, "n_epochs": 1})
    first = {name: value.clone() for name, value in trainer.train(model, 1, 0).policy.state_dict().items()}
    torch.testing.assert_close(trainer.train(model, 1, 1).policy.state_dict(), first)


def test_a_run_of_one_update_learns():
    env = Dial()
    low, high = env.choices(train(env.model(), steps=4096, gamma=0.0))
    assert low < -0.05 < 0.05 < high


def logged(observation_space, action_space, action=None):
    frames = random_actions(observation_space, 201, rng())
    rows = {name: batches.take(frames, part) for name, part in (("obs", slice(-1)), ("next_obs", slice(1, None)))}
    action = random_actions(action_space, 200, rng()) if action is None else action
    data = wm.Transitions.from_arrays(
        **rows, action=action, observation_space=observation_space, action_space=action_space, time_limit=5
    )
    return data, fit(data, "deterministic", steps=1)


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_missing_action_bounds_are_those_of_the_data(bound):
    space = spaces.Box(np.float32([-bound, 0]), np.float32([bound, bound]))
    _, model = logged(spaces.Box(0, 1, (1,)), space, np.linspace([-50, 10], [50, 300], 200))
    expected = spaces.Box(np.float32([-50, 0]), np.float32([50, 300]))
    assert wm.make_sb3_env(model).action_space == train(model, SAC).action_space == expected


def test_loose_bounds_do_not_throw_an_agent_out_of_the_data():
    _, model = logged(spaces.Box(0, 1, (1,)), spaces.Box(-1e6, 1e6, (1,)), np.linspace([20], [30], 200))
    actions = train(model, use_sde=False).predict(np.zeros((500, 1)))[0]
    assert 20 < np.quantile(actions, 0.25) < np.quantile(actions, 0.75) < 30


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_small_images_odd_keys_and_a_constant_action(algorithm, tmp_path):
    number = spaces.Box(0, 1, (2,))
    parts = {"view": spaces.Box(0, 255, (7, 7, 3), np.uint8), "arm.pos": number, "arm_pos": number, "items": number}
    data, model = logged(spaces.Dict(parts), spaces.Box(np.float32([0, 4]), np.float32([1, 4])))
    obs = single(model.observation_space, data.obs)
    train(model, algorithm).save(tmp_path / "agent.zip")
    agent = algorithm.load(tmp_path / "agent.zip", env=wm.LearnedTransitionEnv(model))
    assert model.action_space.contains(agent.predict(obs)[0])

    options = {"n_steps": 32, "batch_size": 32} if algorithm is PPO else {"buffer_size": 64, "learning_starts": 28}
    by_hand = algorithm("MultiInputPolicy", wm.make_sb3_env(model), seed=0, **options).learn(32)
    assert len(by_hand.observation_space) == 4
    for each in (agent, by_hand):
        assert model.action_space.contains(wm.RawAgent(each, model).predict(obs)[0])
        assert len(wm.collect(wm.LearnedTransitionEnv(model), 3, policy=each)) == 3


@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, RecurrentPPO, DQN, QRDQN, SAC, TD3, TQC, CrossQ])
def test_every_algorithm_trains_and_its_file_holds_no_code(algorithm, quick_model, tmp_path):
    env_id = "CartPole-v1" if algorithm in (DQN, QRDQN) else "Pendulum-v1"
    agent = train(quick_model(env_id, "density"), algorithm, **({"n_steps": 2} if algorithm is TRPO else {}))
    assert agent._n_updates >= (4 if hasattr(agent, "replay_buffer") else 1)
    agent.save(tmp_path / "agent.zip")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        items = [item for item in json.loads(archive.read("data")).values() if isinstance(item, dict)]
    # cloudpickle names itself only where it stores bytecode, which other versions of Python cannot run.
    assert not any(b"cloudpickle" in base64.b64decode(item.get(":serialized:", "")) for item in items)

    loaded = load_agent(tmp_path / "agent.zip")
    assert type(loaded) is algorithm
    env = gym.make(env_id, max_episode_steps=10)
    env.reset = lambda *, seed=None, options=None, reset=env.reset: reset(seed=0)
    result = wm.compare(loaded, quick_model(env_id, "density"), env, episodes=2)
    assert result.real.mean == pytest.approx(evaluate_policy(agent, Monitor(env), 1)[0], abs=1e-4)


def test_threads_get_the_agents_that_they_would_in_turn(quick_model):
    model = quick_model("CartPole-v1", "density")

    def weights(seed):
        return train(model, steps=1024, seed=seed, n_steps=4, batch_size=128).policy.parameters_to_vector()

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(weights, (1, 2)))
    np.testing.assert_array_equal(together, [weights(1), weights(2)])


@pytest.mark.parametrize(("env_id", "branches"), [("Pendulum-v1", True), ("FrozenLake-v1", False)])
def test_episodes_begin_at_other_logged_states_only_where_starts_are_a_thin_sample(quick_model, env_id, branches):
    model = quick_model(env_id, "density")
    first = train(model).get_env().reset()
    assert (len(np.unique(first, axis=0)) > len(model.experience.starts)) == branches
