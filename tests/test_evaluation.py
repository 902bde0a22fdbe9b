import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counter, fit, rng

import worldmodels as wm
from worldmodels.drawing import save_figure
from worldmodels.evaluation.exact_dynamics import exact_dynamics, exact_return
from worldmodels.evaluation.figures import report_figure


def lake_table(steps=20_000, **arguments):
    return fit(wm.collect(gym.make("FrozenLake-v1", **arguments), steps, seed=0), "tabular")


def test_l1_against_a_hand_worked_case():
    eye = np.eye(2, dtype=np.float32)
    env = gym.make("SGANGrid1D-v0", size=2, controlled=False)
    # From the left cell: right, left, or two agents, a third each. The right cell was never seen.
    data = wm.Transitions.from_arrays(
        obs=eye[[0, 0, 0]], next_obs=[eye[1], eye[0], [1, 1]], observation_space=env.observation_space
    )
    report = wm.evaluate(fit(data, "tabular"), env, draws=100_000)
    assert report.l1 == pytest.approx((1 / 3 + 2) / 2, abs=0.01)
    assert report.validity == pytest.approx((2 / 3 + 0) / 2, abs=0.01)
    assert json.loads(report.to_json())["known"] == 0.5


def test_toy_text_scores_only_reachable_live_states():
    assert len(exact_dynamics(gym.make("FrozenLake-v1"), rng()).states) == 11
    assert len(exact_dynamics(gym.make("Taxi-v4"), rng()).states) == 400
    assert exact_return(gym.make("FrozenLake-v1"), "optimal", horizon=100) == pytest.approx(0.744, abs=0.001)
    assert wm.evaluate(lake_table(), "FrozenLake-v1").l1 < 0.12
    assert wm.evaluate(lake_table(is_slippery=False), "FrozenLake-v1").l1 > 1


def test_a_wrong_reference_is_named(quick_model):
    with pytest.raises(ValueError, match="same env arguments"):
        wm.evaluate(quick_model("Pendulum-v1", "density"), "CartPole-v1")
    with pytest.raises(ValueError, match="same env arguments"):
        wm.evaluate(lake_table(100), "FrozenLake8x8-v1")


def test_held_out_scores_tell_a_right_model_from_a_wrong_one(tmp_path):
    held_out = wm.collect("FrozenLake-v1", 2000, seed=5)
    right, wrong = (wm.evaluate(lake_table(is_slippery=slips), held_out) for slips in (True, False))
    assert right.energy.model < wrong.energy.model
    assert right.energy.baseline == pytest.approx(np.mean(held_out.obs != held_out.next_obs))
    table = gym.make("FrozenLake-v1").unwrapped.P
    steps = zip(held_out.obs, held_out.action, held_out.next_obs, strict=True)
    truth = [sum(p for p, state, *_ in table[obs][action] if state == later) for obs, action, later in steps]
    assert right.log_likelihood == pytest.approx(np.log(truth).mean(), abs=0.01)
    assert right.calibration.model < 0.04 < wrong.calibration.model
    assert list(right.drift)[:4] == [1, 2, 5, 10]
    assert right.drift[10].model < right.drift[10].baseline
    assert any("impossible" in text for text in wrong.warnings)
    assert json.loads(wrong.to_json())["energy"] == wrong.energy._asdict()
    save_figure(report_figure(right), tmp_path / "report.png")
    assert (tmp_path / "report.png").stat().st_size > 20_000


def test_warnings_are_plain():
    data = wm.Transitions.from_arrays(
        obs=[0] * 200,
        next_obs=[0] * 200,
        action=[0, 1] * 100,
        reward=[1, 1] + [0] * 198,
        action_space=gym.spaces.Discrete(3),
    )
    report = wm.evaluate(fit(data, "tabular"), data)
    assert report.warnings == ["only 2 rewarded steps in the training data", "action 2 never tried"]
    assert report.action_coverage == pytest.approx(2 / 3)


def test_compare_covers_the_true_return_and_follows_the_task():
    model = fit(wm.collect(Counter(), 20_000, seed=0), "tabular")
    length = (1 - 0.7**8) / 0.3
    for task, pay in ((model, 1), (model.with_task(reward_fn=lambda obs, action, next_obs: 3 * action), 3)):
        result = wm.compare(lambda obs: 1, task, Counter(), episodes=2000)
        for estimate in (result.imagined, result.real):
            assert estimate.mean == pytest.approx(pay * length, abs=estimate.high - estimate.low)


def test_compare_ends_in_an_env_with_no_time_limit():
    model = fit(wm.collect("CliffWalking-v1", 500, seed=0), "tabular")
    result = wm.compare(lambda obs: 3, model, "CliffWalking-v1", episodes=2)
    assert (result.real.mean, result.imagined.mean) == (-1000, -1000)
