import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, fit, rng
from torch import nn

import worldmodels as wm
from worldmodels.codecs.layout import ObservationLayout
from worldmodels.codecs.pixels import pixel_batch
from worldmodels.data.transitions import Description
from worldmodels.families import paper
from worldmodels.nets import losses
from worldmodels.nets.paper import PaperCritic, PaperGenerator


def weight_shapes(network):
    kinds = nn.Linear | nn.Conv3d | nn.ConvTranspose2d
    return sorted(tuple(layer.weight.shape) for layer in network.modules() if isinstance(layer, kinds))


@pytest.mark.parametrize(
    ("shape", "frames", "generator", "critic"),
    [
        (  # the first dense layer also takes the one-hot action
            (5,),
            0,
            [(512, 6), (512, 512), (512, 640), (512, 512), (5, 512)],
            [(512, 6), (512, 512), (512, 5), (512, 512), (512, 1024), (1, 512)],
        ),
        (
            (20, 20, 1),
            0,
            [
                (64, 1, 1, 4, 4),
                (128, 64, 1, 4, 4),
                (512, 3201),
                (512, 640),
                (3200, 512),
                (128, 64, 4, 4),
                (64, 1, 4, 4),
            ],
            [(64, 1, 2, 4, 4), (128, 64, 1, 4, 4), (512, 3201), (512, 512), (1, 512)],
        ),
        (
            (64, 64, 2),
            2,
            [
                *[(64, 1, 2, 4, 4), (128, 64, 1, 4, 4), (256, 128, 1, 4, 4), (512, 16385), (512, 640), (16384, 512)],
                *[(256, 128, 4, 4), (128, 64, 4, 4), (64, 1, 4, 4)],
            ],
            [(64, 1, 2, 4, 4), (128, 64, 2, 4, 4), (256, 128, 1, 4, 4), (512, 16385), (512, 512), (1, 512)],
        ),
    ],
)
def test_the_networks_are_the_papers(shape, frames, generator, critic):
    obs = rng().random((2, *shape), np.float32)
    data = dataclasses.replace(
        wm.Transitions.from_arrays(obs=obs, next_obs=obs), description=Description(frames=frames)
    )
    config = paper.configure(data, ObservationLayout(data.observation_space, [None]))
    networks = PaperGenerator(config, torch.Generator()), PaperCritic(config, torch.Generator())
    assert [weight_shapes(network) for network in networks] == [sorted(generator), sorted(critic)]
    rows = pixel_batch(obs, data.action, obs, data.action_space, config.frames)
    outcomes = networks[0].generate(rows, torch.Generator(), noisy=True)
    assert outcomes.points[:, 0].shape == outcomes.real.shape == (2, np.prod(shape) // max(1, frames))
    assert networks[1](outcomes.critic_inputs, torch.arange(2))(outcomes.real).shape == (2,)
    assert outcomes.penalty < 0


def test_each_pair_gets_its_t_draws_and_the_critic_five_steps(monkeypatch):
    calls, original, generator_steps = [], losses.sgan_critic_loss, []

    def spy(critic, real, fake, mix, weight):
        calls.append((real - fake, weight))
        return original(critic, real, fake, mix, weight)

    monkeypatch.setattr(losses, "sgan_critic_loss", spy)
    monkeypatch.setattr(losses, "generator_loss", lambda s, o: generator_steps.append(1) or -(s * o).sum(dim=1))
    fit(wm.collect(gym.make("SGANGrid1D-v0", controlled=False), 500, seed=0), "sgan", recipe="paper", steps=2)
    assert (len(calls), len(generator_steps)) == (10, 2)
    gaps, weight = calls[0]
    pairs, draws = gaps.unique(dim=0, return_counts=True)
    assert (len(pairs), draws.tolist()) == (32, (pairs.norm(dim=1) / 0.3).floor().tolist())
    assert (weight * gaps.norm(dim=1)).tolist() == pytest.approx([1 / 32] * len(gaps))


@pytest.mark.parametrize("family", ["sgan", "gp-wgan", "deterministic"])
def test_it_fits_pictures_and_delivers_whole_tiles(family, tmp_path):
    data = wm.collect(gym.make("SGANGrid1D-v0", observation="image"), 200, seed=0)
    model = fit(data, family, recipe="paper", steps=1)
    outcome = model.sample(data.obs, data.action, rng())
    assert set(np.unique(outcome.next_obs)) <= {0, 1}
    assert len(np.unique(model.sample_raw(data.obs, data.action, rng()))) > 100
    model.save(tmp_path / "paper.wm")
    assert_same(tuple(wm.load_model(tmp_path / "paper.wm").sample(data.obs, data.action, rng())), tuple(outcome))
