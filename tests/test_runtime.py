"""The runtime against the plain modules, which are the definition."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, fit, rng, share
from test_format_1 import FOLDER

import worldmodels as wm
from worldmodels.benchmarks import operations
from worldmodels.data import batches
from worldmodels.model.compiled_step import CompiledStep
from worldmodels.runtime import compiled
from worldmodels.runtime.compiled import CompiledFunction

pytestmark = pytest.mark.filterwarnings("error:Sampling falls back")


def assert_runtime_agrees(model, rows):
    step, stream = model.dynamics.steps[0], rng()
    obs, action, _ = batches.take(model.experience.examples, stream.integers(50, size=rows))
    now, inputs, _ = step.codec.read(obs, action)
    inputs[2::3] *= 50  # far from the data
    fast = CompiledStep(step)
    call = fast._function.call(threading.get_ident(), rows)
    call.inputs[0][:rows], call.inputs[1][:rows] = inputs, now.cells
    call.inputs[2][:], call.inputs[3][:] = (
        stream.exponential(size=call.inputs[2].shape),
        stream.normal(size=call.inputs[3].shape),
    )
    call.run()
    for got, expected in zip(call.outputs, fast.plain(*map(torch.from_numpy, call.inputs)), strict=True):
        np.testing.assert_allclose(got, expected.numpy(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize(
    "name",
    ["pendulum-sgan", "cartpole-deterministic", "blackjack", "bounds", "history", "fences-gp-wgan", "camera-sgan"],
)
def test_the_runtime_gives_what_torch_gives_for_the_same_noise(name, rows):
    assert_runtime_agrees(wm.load_model(FOLDER / f"{name}.wm"), rows)


@pytest.mark.parametrize(
    "world",
    [
        operations.amounts(1.0, 1.0, 5.0),
        operations.coupled(0.9, 1.0),
        operations.deadline(20, 0.01),
        operations.Inventory(12, 6, 3.0, 2.0, 1.0),
        operations.rare_loss(50, 0.02, 0.1),
        operations.wheel(0.0, 360.0, 0.1),
    ],
)
def test_the_runtime_takes_every_kind_of_column(world):
    assert_runtime_agrees(fit(wm.collect(world, 3000, seed=0), "density", steps=20), 40)


@pytest.mark.parametrize("size", [1, 200])
def test_grids_draw_at_the_probabilities_that_the_network_gives(size):
    data = wm.collect(gym.make("SGANGrid2DRandomBackground-v0", max_episode_steps=5), 2000, seed=0)
    model, stream = fit(data, "density", steps=60).with_task(unknown="flag"), rng()
    step = batches.repeat(batches.take((data.obs, data.action), [7]), size)
    drawn = np.concatenate([model.sample(*step, stream).next_obs for _ in range(2000 // size)])
    first, inverse = batches.distinct(drawn)
    stated = np.exp(model.log_prob(*batches.repeat(batches.take(step, [0]), len(first)), drawn[first]))
    assert len(first) > 1
    assert (np.bincount(inverse) / 2000).tolist() == [share(p, 2000) for p in stated]
    two_agents = data.obs[:1].copy()
    two_agents[0, :4, :4] = 1, 0
    assert model.sample(np.r_[data.obs[:1], two_agents], data.action[:2], stream).known.tolist() == [True, False]


def test_a_function_that_branches_on_its_values_is_left_to_torch():
    assert CompiledFunction(lambda x: [x + 1 if x.sum(dim=0).item() > 0 else x], [np.ones((1, 1))]).call(0, 1) is None


def test_a_broken_runtime_falls_back_to_torch(monkeypatch):
    step = wm.load_model(FOLDER / "cartpole-deterministic.wm").experience.examples[:2]
    fast = wm.load_model(FOLDER / "cartpole-deterministic.wm").sample(*step, rng())
    monkeypatch.setattr(compiled, "_session", lambda graph: 1 / 0)
    with pytest.warns(UserWarning, match="falls back to torch"):
        plain = wm.load_model(FOLDER / "cartpole-deterministic.wm").sample(*step, rng())
    np.testing.assert_allclose(plain.next_obs, fast.next_obs, atol=1e-5)


def test_the_first_sample_may_come_from_several_threads_at_once():
    model, twin = (wm.load_model(FOLDER / "pendulum-sgan.wm") for _ in range(2))
    step = batches.take(model.experience.examples[:2], slice(20))
    with ThreadPoolExecutor(4) as pool:
        drawn = tuple(pool.map(lambda seed: model.sample(*step, rng(seed)), range(4)))
    assert_same(drawn, tuple(twin.sample(*step, rng(seed)) for seed in range(4)))
