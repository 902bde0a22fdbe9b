import copy

import gymnasium as gym
import pytest
import torch
from helpers import NEURAL, fit, rng

import worldmodels as wm
from worldmodels.models import recipes
from worldmodels.models.training import Descent, map_tensors, take


class MetaGenerator(torch.Generator):
    device = torch.device("meta")


@pytest.mark.parametrize(
    ("env_id", "family", "recipe"),
    [
        *((env_id, family, "fast") for env_id in ("SGANGrid2D-v0", "MountainCar-v0") for family in NEURAL),
        ("SGANGrid2DObstacle-v0", "gp-wgan", "paper"),
    ],
)
def test_a_training_step_stays_on_its_device_and_reads_nothing_back(env_id, family, recipe, monkeypatch):
    """The meta device has shapes and no values, so a host read or a stray CPU tensor is an error."""
    stepped = []

    def step_on_meta(network, family, encoding, examples, run):
        twin = copy.deepcopy(network).to("meta")
        run = run._replace(rng=MetaGenerator())
        rows = map_tensors(lambda tensor: tensor.to("meta"), take(examples.rows, torch.arange(8)))
        if recipe == "paper":
            plan = recipes._paper_plan(twin, family, run)
        else:
            plan = recipes._fast_plan(twin, family, encoding, examples, run)
        for _ in range(5):
            plan.objective.step(rows, torch.ones(8, device="meta"), 0.5)

    monkeypatch.setattr(recipes, "_schedule", lambda *_: (1, 8))
    monkeypatch.setattr(recipes, "_start_simple", lambda *_: None)  # set-up, and no part of a step
    monkeypatch.setattr("worldmodels.models.neural_fit.train_member", step_on_meta)
    monkeypatch.setattr(
        Descent, "step", lambda self, loss, _: stepped.append(loss) or loss.backward(inputs=self.parameters)
    )
    fit(wm.collect(env_id, 300, seed=0), family, recipe=recipe, steps=1)
    assert stepped[-1].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", NEURAL)
def test_a_model_trained_on_a_gpu_runs_on_the_cpu(family, tmp_path):
    data = wm.collect(gym.make("SGANGrid2D-v0"), 1000, seed=0)
    fit(data, family, steps=20, device="cuda").save(tmp_path / "model")
    assert wm.load_model(tmp_path / "model").sample(data.obs, data.action, rng()).known.all()
