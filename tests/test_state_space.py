"""The filter's maths, against finite differences and known plants."""

import numpy as np
import pytest
from helpers import rng

import worldmodels as wm
from worldmodels.benchmarks.hidden_worlds import LateAction
from worldmodels.memory import growth
from worldmodels.memory.identify import Identification
from worldmodels.memory.signals import Signals
from worldmodels.memory.simulate import jacobians, simulate
from worldmodels.memory.windows import Record, draw_windows
from worldmodels.nets.state_space import StateSpace


def random_problem():
    r, chain = rng(), np.repeat(np.arange(8), [5, 30, 12, 40, 3, 25, 20, 15])
    signals = (r.normal(size=(len(chain), size)) for size in (2, 1, 2))
    record = Record(*signals, chain, np.diff(chain, prepend=-1) > 0)
    weights = (0.2 * r.normal(size=shape) for shape in ((1, 6, 4), (1, 10, 3), (1, 13, 4)))
    model = StateSpace(*weights, np.array([[[-9, -9, -0.3, -9], [9, 9, 9, 0.2]]]), np.array([1.0, 0.0]))
    return model, record, draw_windows(record, 200, 6, 6, r)


def test_windows_stay_inside_their_episode():
    _, record, (row, age, free) = random_problem()
    assert (record.chain[row] == record.chain[row - age]).all()
    assert (age[0] == 0).all()
    assert 0 < free.max() <= 6


def test_the_jacobian_matches_finite_differences():
    model, record, windows = random_problem()
    run = simulate(model, record, windows)
    assert (run.next_states[..., 2] == -0.3).any()
    ours = np.concatenate([block for _, block in jacobians(model, record, windows, run)], axis=1)
    is_fixed = np.r_[np.zeros(len(model.weights) - 8, bool), [True, True, False, False] * 2]  # the outputs' limits
    assert not ours[..., is_fixed].any()
    for index, step in enumerate(5e-5 * np.diag(~is_fixed)):
        below, above = (simulate(model.with_weights(model.weights + each), record, windows) for each in (-step, step))
        slope = (below.errors - above.errors) / 1e-4
        assert np.abs(ours[..., index] - slope).sum() <= 0.01 * np.abs(slope).sum() + 1e-3


def test_growing_and_padding_leave_the_predictions_alone():
    model, record, windows = random_problem()
    run = simulate(model, record, windows)
    features = run.features.reshape(-1, run.features.shape[2])
    larger = [move(model, features, rng()) for move in (growth.more_states, growth.more_units)]
    for other in (*larger, growth.padded(model, 7, 5)):
        assert len(other.weights) > len(model.weights)
        np.testing.assert_allclose(simulate(other, record, windows).errors, run.errors, atol=1e-6)


def identified(data, work=2e10):
    return Identification(Signals.of(data), work, rng(), lambda share: None).run()


@pytest.mark.slow
def test_a_plant_that_settles_is_not_taken_for_an_integrator():
    assert identified(LateAction(delay=1).log(2000, 0)).integrates.tolist() == [False]


def test_a_controller_that_answers_the_noise_is_not_learned_in_place_of_the_plant():
    r, state, speed, rows = rng(), 0.0, 0.0, []
    for _ in range(3000):
        rows.append((state, action := -0.8 * state + 0.2 * r.normal()))
        speed = 0.6 * speed + 0.5 * action + 0.3 * r.normal()
        state = 0.8 * state + speed
    obs, action = np.array(rows).T[..., None]
    assert identified(wm.Transitions.from_arrays(obs=obs, action=action)).reacts
    assert not identified(LateAction(delay=1).log(2000, 0)).reacts
