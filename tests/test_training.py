"""The one trainer: when it stops, and that it goes on."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_same, fit, rng

import worldmodels as wm
from worldmodels.training.optimiser import Optimiser
from worldmodels.training.schedule import Budget, Schedule


class Killed(BaseException):
    """Nothing in the package catches this, so it leaves only what was on disk already."""


@pytest.fixture(scope="module")
def data():
    return wm.collect("Pendulum-v1", 400, seed=0)


def count_steps(monkeypatch, stop_at=None, failure=Killed):
    taken, original = [], Optimiser.step

    def step(self, loss, progress):
        taken.append(progress)
        if len(taken) == stop_at:
            raise failure
        original(self, loss, progress)

    monkeypatch.setattr(Optimiser, "step", step)
    return taken


def steps_until_finished(improves_until):
    schedule, progress = Schedule(least=100, most=1000, plateau=1000, end=1000), []
    while not schedule.finished:
        progress.append(schedule.progress)
        schedule.step += 1
        if schedule.check_is_due:
            schedule.note_check(schedule.step <= improves_until)
    assert progress == sorted(progress)
    assert schedule.progress == 1
    return schedule.step


def test_a_plateau_ends_the_schedule_early_and_gains_keep_it_going_up_to_the_cap():
    assert 150 <= steps_until_finished(0) < 200 < 500 < steps_until_finished(200) < steps_until_finished(1000) == 1000


def test_the_cap_grows_with_the_data_and_given_steps_are_exact():
    assert [Budget.for_rows(rows, 1, steps=None).most for rows in (10, 10**3, 10**6, 10**9)] == [
        1000,
        1500,
        15_000,
        30_000,
    ]
    assert Budget.for_rows(10**6, 1, steps=7)[:2] == (7, 7)


def test_pure_noise_stops_well_before_the_cap(monkeypatch):
    taken, values = count_steps(monkeypatch), rng().normal(size=(3001, 1))
    fit(wm.Transitions.from_arrays(obs=values[:-1], next_obs=values[1:]), "density")
    assert len(taken) < 0.6 * Budget.for_rows(3000, 1, steps=None).most


@pytest.mark.parametrize(("family", "stop_at"), [("density", 15), ("density", 45), ("sgan", 60)])
def test_after_a_kill_the_same_call_ends_with_the_same_model(data, family, stop_at, tmp_path, monkeypatch):
    whole, path = fit(data, family, steps=30), tmp_path / "checkpoint"
    monkeypatch.setattr("worldmodels.training.job._SECONDS_BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        count_steps(patch, stop_at)
        fit(data, family, steps=30, checkpoint=path)
    with pytest.raises(ValueError, match="other data, options or seed"):
        fit(data[1:], family, steps=30, checkpoint=path)
    taken = count_steps(monkeypatch)
    assert_same(fit(data, family, steps=30, checkpoint=path).dynamics.weights, whole.dynamics.weights)
    assert len(taken) <= (90 if family == "sgan" else 60) - stop_at + 2
    assert not path.exists()


def test_a_saved_model_goes_on_with_its_optimiser_and_its_critic(data, tmp_path):
    fit(data, "sgan", steps=20).save(tmp_path / "model")
    before = wm.load_model(tmp_path / "model").dynamics.trainers["sgan 1"].arrays
    after = fit(data, init=tmp_path / "model", steps=5, learning_rate=1e-12).dynamics.trainers["sgan 1"].arrays
    assert after["moments0"]["encoder.numbers.weight/step"] == 25
    np.testing.assert_allclose(after["weights1"]["entry.weight"], before["weights1"]["entry.weight"], atol=1e-8)


def test_an_interrupted_model_finishes_its_plan(data, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:  # noqa: PT012
        count_steps(patch, 51, KeyboardInterrupt)
        fit(data, "density", steps=30)
    taken = count_steps(monkeypatch)
    fit(data, init=caught.value.partial, steps=30)
    assert taken[30:] == pytest.approx(np.arange(20, 30) / 30)


def test_fits_in_several_threads_equal_the_same_fits_in_turn(data):
    def weights(seed):
        return wm.fit(data, "sgan", seed=seed, steps=15, progress=False).dynamics.weights

    torch.set_num_threads(2)
    with ThreadPoolExecutor(3) as pool:
        together = tuple(pool.map(weights, range(3)))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert_same(together, tuple(map(weights, range(3))))
    assert threads == 2


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting", [default_float64, lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad]
)
def test_the_users_torch_settings_change_nothing(data, setting, tmp_path):
    def result():
        fit(data, "density", steps=5).save(tmp_path / "model")
        model = wm.load_model(tmp_path / "model")
        return model.sample(data.obs, data.action, rng()), model.log_prob(data.obs, data.action, data.next_obs)

    with setting():
        inside = result()
    assert_same(inside, result())
