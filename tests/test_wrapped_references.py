"""`evaluate` scores against an env as it is wrapped."""

import gymnasium as gym
import pytest
from gymnasium.wrappers import StickyAction, TransformObservation, TransformReward
from helpers import fit, rng

import worldmodels as wm
from worldmodels.evaluation.exact_dynamics import exact_dynamics, exact_return


@pytest.fixture(autouse=True)
def _short_play(monkeypatch):
    monkeypatch.setattr("worldmodels.evaluation.played._MOST_STEPS", 40_000)


def table(env):
    return fit(wm.collect(env, 30_000, seed=0), "tabular")


@pytest.mark.parametrize(
    ("wrap", "slips"),
    [
        (lambda env: TransformReward(env, lambda reward: reward - 0.1), True),
        (lambda env: StickyAction(env, 0.5), False),
    ],
)
def test_a_model_of_the_wrapped_env_is_the_right_one(wrap, slips):
    plain, wrapped = gym.make("FrozenLake-v1", is_slippery=slips), wrap(gym.make("FrozenLake-v1", is_slippery=slips))
    right, wrong = (wm.evaluate(table(env), wrapped) for env in (wrapped, plain))
    assert right.joint_l1 < 0.15
    assert wrong.joint_l1 > 0.4
    assert "steps of the wrapped env" in str(right)


def test_a_wrapper_that_changes_only_the_odds_is_noticed():
    class Steadier(gym.Wrapper):
        """Every step stays possible under the table, but the lake slips less."""

        def step(self, action):
            first = self.unwrapped.s
            for _ in range(2):
                self.unwrapped.s = first
                result = self.unwrapped.step(action)
                if result[0] == self.unwrapped.P[first][action][1][1]:
                    break
            return result

    with pytest.raises(TypeError, match="no exact return"):
        exact_return(Steadier(gym.make("FrozenLake-v1")), "optimal", horizon=10)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "SGANGrid2D-v0"])
def test_a_wrapper_that_changes_nothing_keeps_the_exact_table(env_id):
    assert exact_dynamics(TransformObservation(gym.make(env_id), lambda obs: obs, None), rng()).measured_steps == 0
