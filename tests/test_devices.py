import gymnasium as gym
import optree
import pytest
import torch
from helpers import NEURAL, fit, rng

import worldmodels as wm
from worldmodels.families import neural
from worldmodels.training.examples import to_device
from worldmodels.training.optimiser import Optimiser


@pytest.mark.parametrize(
    ("env_id", "family", "recipe"),
    [
        *((env_id, family, "fast") for env_id in ("SGANGrid2D-v0", "MountainCar-v0") for family in NEURAL),
        ("SGANGrid2DObstacle-v0", "gp-wgan", "paper"),
    ],
)
def test_a_training_step_stays_on_its_device_and_reads_nothing_back(env_id, family, recipe, monkeypatch):
    """The meta device has shapes and no values, so a host read or a stray CPU tensor is an error."""
    stepped, plans = [], {}

    def one_step(name, objective, examples, budget, rng, job):
        plans.setdefault(job.device.type, []).append(budget)
        rows, weight = to_device(next(examples.batches(10, rng)), job.device)
        assert not any(tensor.dtype == torch.float64 for tensor in optree.tree_leaves((rows, weight)))  # as on mps
        objective.step(rows, weight, 0.5)

    monkeypatch.setattr(neural, "train", one_step)
    monkeypatch.setattr(neural, "weights_of", lambda networks: 1 / 0)
    monkeypatch.setattr(
        Optimiser, "step", lambda self, loss, _: stepped.append(loss) or loss.backward(retain_graph=True)
    )
    for device in ("cpu", "meta"):
        with pytest.raises(ZeroDivisionError):  # the meta device has no weights to keep
            fit(wm.collect(env_id, 300, seed=0), family, recipe=recipe, device=device)
    assert stepped[-1].is_meta
    assert plans["meta"] == plans["cpu"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", NEURAL)
def test_a_model_trained_on_a_gpu_runs_on_the_cpu(family, tmp_path):
    data = wm.collect(gym.make("SGANGrid2D-v0"), 1000, seed=0)
    fit(data, family, steps=20, device="cuda").save(tmp_path / "model")
    assert wm.load_model(tmp_path / "model").sample(data.obs, data.action, rng()).known.all()
