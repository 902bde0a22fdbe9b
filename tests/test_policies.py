"""Recurrent state, masks, noise and normalisation, wherever a policy is run; and the limits that episodes show."""

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Counter, fit, share
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import worldmodels as wm
from worldmodels.cli import data as data_verbs
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.time_limits import time_limit_shown

MODES = [None, *AutoresetMode]


def copies(make, mode):
    return make() if mode is None else SyncVectorEnv([make] * 3, autoreset_mode=mode)


class Ramp(gym.Env):
    """Shows its step count after an offset, pays the action, and truncates itself. Nothing is random."""

    def __init__(self, length=8, offset=0.0):
        self.observation_space, self.action_space = spaces.Box(-1e4, 1e4, (1,)), spaces.Box(-50, 50, (1,))
        self.length, self.offset = length, offset

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.offset]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.offset + self.time]), float(action[0]), False, self.time == self.length, {}


class Doors(gym.Env):
    """The door that the state names is locked. It tells so through a method or in its info."""

    metadata = {}  # noqa: RUF012
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, by_method=True):
        self.by_method = by_method
        if by_method:
            self.action_masks = lambda: np.arange(3) != self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, self.info()

    def step(self, action):
        reward = -100.0 if action == self.state else 1.0
        self.state = int(self.np_random.integers(3))
        return self.state, reward, bool(self.np_random.random() < 0.2), False, self.info()

    def info(self):
        return {} if self.by_method else {"action_mask": np.int8(np.arange(3) != self.state)}


class Stopwatch:
    """Plays 1 on an episode's third step, which only its state tells it."""

    def predict(self, obs, state=None, episode_start=None, deterministic=False):
        state = np.where(episode_start, 0, 0 if state is None else state + 1)
        return (state == 2).astype(int), state


def third_steps(data):
    return np.arange(len(data)) - np.flatnonzero(data.is_start)[data.episode] == 2


@pytest.mark.parametrize("mode", MODES)
def test_collect_carries_each_copys_state_and_resets_it(mode):
    data = wm.collect(copies(Doors, mode), 300, policy=Stopwatch(), seed=0)
    assert (data.action == third_steps(data)).all()


def test_compare_carries_state_while_other_episodes_end():
    model = fit(wm.collect(Counter(), 20_000, seed=0), "tabular")
    result = wm.compare(Stopwatch(), model, Counter(), episodes=1000)
    assert (result.imagined.mean, result.real.mean) == (share(0.49, 1000),) * 2


def test_a_policy_without_state_is_not_asked_about_ended_copies():
    class Sizes:
        def predict(self, obs, deterministic):
            return np.full(len(obs), len(obs) - 1), "not a state"

    act = PolicyRunner(Sizes(), Doors(), seed=0)
    assert act(np.zeros(3, int)).tolist() == [2, 2, 2]
    assert act(np.zeros(2, int), np.array([True, False, True])).tolist() == [1, 1]


def test_a_recurrent_agent_scores_as_in_its_own_evaluation():
    agent, data = RecurrentPPO("MlpLstmPolicy", Ramp(), seed=0), wm.collect(Ramp(), 400, seed=0)
    expected, _ = evaluate_policy(agent, Monitor(Ramp()), 2)
    forgetful = sum(agent.predict(np.float32([time]), deterministic=True)[0][0] for time in range(8))
    assert forgetful != pytest.approx(expected, rel=0.01)
    model = fit(data, "deterministic", steps=1).with_task(unknown="flag")
    assert wm.compare(agent, model, Ramp(), episodes=2).real.mean == pytest.approx(expected, abs=1e-5)
    assert wm.collect(Ramp(), 16, policy=agent, deterministic=True).reward.sum() == pytest.approx(
        2 * expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("algorithm", "options", "redrawn_at"),
    [
        (PPO, {"sde_sample_freq": 4, "n_steps": 10, "batch_size": 10}, [4, 8, 10, 14, 18]),
        (PPO, {"n_steps": 10, "batch_size": 10}, [10]),
        (SAC, {"train_freq": 6}, [6, 12, 18]),
        (SAC, {"train_freq": (1, "episode")}, [8, 16]),
    ],
)
def test_gsde_noise_is_redrawn_as_in_sb3(algorithm, options, redrawn_at):
    env = gym.wrappers.TransformObservation(Ramp(), np.ones_like, None)
    data = wm.collect(env, 20, policy=algorithm("MlpPolicy", env, use_sde=True, seed=0, **options), seed=0)
    assert (np.flatnonzero(np.diff(data.action[:, 0])) + 1).tolist() == redrawn_at


def test_vec_normalize_is_applied_also_from_the_command_line(tmp_path):
    def make():
        return Ramp(offset=5000.0)

    env = VecNormalize(DummyVecEnv([make]), norm_reward=False)
    agent = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64)
    env.training = False
    expected, _ = evaluate_policy(agent, env, 2, warn=False)
    model = fit(wm.collect(make(), 400, seed=0), "deterministic", steps=1).with_task(unknown="flag")
    assert wm.compare(agent, model, make(), episodes=2).real.mean == pytest.approx(expected, abs=1e-5)

    agent.save(tmp_path / "agent.zip")
    env.save(tmp_path / "statistics.pkl")
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        raw = wm.collect(make(), 8, policy=PPO.load(tmp_path / "agent.zip"), seed=0)
    gym.register("Ramp-v0", make)
    arguments = ["Ramp-v0", "--steps", 8, "--policy", tmp_path / "agent.zip", "-o", tmp_path / "data.wmd"]
    arguments += ["--vec-normalize", tmp_path / "statistics.pkl"]
    CliRunner().invoke(data_verbs.collect, list(map(str, arguments)), catch_exceptions=False)
    del gym.registry["Ramp-v0"]
    actions = wm.Transitions.load(tmp_path / "data.wmd").action
    assert (actions == wm.collect(make(), 8, policy=agent, seed=0).action).all()
    assert (actions != raw.action).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by_method", [True, False])
def test_masks_are_logged_and_random_actions_keep_to_them(mode, by_method):
    data = wm.collect(copies(lambda: Doors(by_method), mode), 1000, seed=0)
    assert (data.action_mask == (data.obs[:, None] != np.arange(3))).all()
    lost = data.terminated & (by_method and mode is AutoresetMode.SAME_STEP)  # the reset came first
    assert (data.next_action_mask == ((data.next_obs[:, None] != np.arange(3)) | lost[:, None])).all()
    assert (data.action != data.obs).all()
    assert np.mean(data.action == (data.obs + 1) % 3) == share(0.5, 1000)


def test_masks_of_several_parts_and_masks_that_cannot_be_kept():
    class Parts(Doors):
        action_space = spaces.MultiDiscrete([2, 3], start=[5, -1])
        mask = np.int8([0, 1]), np.int8([1, 0, 1])

        def step(self, action):
            return 0, 0.0, False, False, self.info()

        def info(self):
            return {"action_mask": self.mask}

    env = Parts(by_method=False)
    assert np.unique(wm.collect(env, 50, seed=0).action, axis=0).tolist() == [[6, -1], [6, 1]]
    env.mask = np.ones(4)
    with pytest.warns(UserWarning, match="4 flags for 5 choices"):
        assert wm.collect(env, 5).action_mask is None
    env.mask = np.zeros(5)
    with pytest.raises(ValueError, match="allows no action"):
        wm.collect(env, 5)


def test_a_maskable_agent_gets_the_real_envs_masks():
    agent = MaskablePPO("MlpPolicy", Doors(), seed=0)
    agent.policy.action_net.bias.data[0] = 10  # it would walk into the locked door at every start
    returns, lengths = evaluate_masked(agent, Monitor(Doors()), 20, return_episode_rewards=True)
    assert returns == lengths
    data = wm.collect(Doors(), 300, policy=agent, seed=0)
    assert (data.reward == 1).all()
    result = wm.compare(agent, fit(data, "tabular"), Doors(), episodes=20)
    assert result.real.mean == result.real_length


def test_taxi_is_collected_and_scored_on_legal_actions():
    data = wm.collect("Taxi-v4", 60_000, seed=0)
    assert data.action_mask[np.arange(len(data)), data.action].all()
    assert data.reward.min() == -1
    assert wm.evaluate(fit(data, "tabular"), "Taxi-v4", draws=2).l1 < 0.1


class Repeat(gym.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(4):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


@pytest.mark.parametrize(
    ("env", "limit"), [(Repeat(gym.make("Pendulum-v1")), 50), (gym.wrappers.TimeLimit(Ramp(20), 1000), 20)]
)
def test_the_time_limit_is_the_one_that_episodes_show(env, limit):
    model = fit(wm.collect(env, 130, seed=0), "deterministic", steps=1)
    result = wm.compare(None, model, env, episodes=2)
    assert (model.time_limit, result.imagined_length, result.real_length) == (limit,) * 3
    options = {"algorithm_options": {"n_steps": 1, "batch_size": 64}, "model_options": {"steps": 1}}
    stop = {"callback": lambda result: len(result.rounds) == 3, "progress": False}
    assert wm.dyna(PPO, env, real_steps=320, imagined_steps=64, seed=0, **options, **stop).model.time_limit == limit


@pytest.mark.parametrize(
    ("lengths", "truncated", "limit"),
    [
        ([9, 30, 4], [0, 0, 0], 100),
        ([3, 60, 11, 25], [1, 1, 1, 1], 100),  # cut for another reason than time
        ([3, 4, 5, 6, 40, 40, 40], [1] * 7, 40),
        ([47, 52, 50, 8], [1, 1, 1, 0], 52),
        ([150, 20], [0, 0], None),
    ],
)
def test_what_episodes_show_of_a_declared_limit_of_100(lengths, truncated, limit):
    assert time_limit_shown(np.array(lengths), np.array(truncated, bool), 100) == limit
