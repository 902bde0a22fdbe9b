import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, rng

import worldmodels as wm
from worldmodels.benchmarks.worlds import PaintedGrid
from worldmodels.codecs.camera import AutoencoderFitConfig
from worldmodels.codecs.layout import ObservationLayout
from worldmodels.codecs.transition import ParsedTransitions, TransitionCodec
from worldmodels.model.support import Support
from worldmodels.training.job import Job

SLIP = (0.7, 0.1, 0.1, 0.1)


def encode(data):
    layout = ObservationLayout.fit(data, None, AutoencoderFitConfig(4, 1, Job(0, torch.device("cpu"), progress=False)))
    return TransitionCodec.fit(ParsedTransitions.of(data, layout), layout, data.action_space, None)


def through(codec, data):
    _, inputs, condition = codec.read(data.obs, data.action)
    choices, possible = codec.encode(condition, inputs, codec.layout.parse(data.next_obs))
    assert possible.all()
    for pick, allowed in zip(choices.picks, condition.allowed, strict=True):
        assert allowed.gather(1, pick[:, None]).all()
    cells, columns = codec.decode(condition, inputs, choices)
    return codec.layout.write(columns.numpy(), cells.numpy())


def channels_first(env):
    space = gym.spaces.Box(0, 127, np.roll(env.observation_space.shape, 1), env.observation_space.dtype)
    return gym.wrappers.TransformObservation(env, lambda obs: np.moveaxis(obs, 2, 0), space)


@pytest.mark.parametrize(
    ("make", "grid"),
    [
        (lambda: gym.make("SGANGrid1D-v0", size=20, observation="image"), (1, 20)),
        (lambda: gym.make("SGANGrid2DObstacle-v0"), (5, 5)),
        (lambda: gym.make("SGANGrid2DObstacle-v0", observation="vector"), (1, 25)),
        (lambda: gym.make("SGANGrid2DRandomBackground-v0"), (5, 5)),
        (lambda: PaintedGrid((3, 7), (6, 6, 3), np.uint8, SLIP, walls=[(1, 2)]), (3, 7)),
        (lambda: channels_first(PaintedGrid((6, 4), (3, 2, 3), np.float64, SLIP, wrap=True)), (6, 4)),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("SGANGrid2D-v0"), 2), (10, 5)),
    ],
)
def test_tile_pictures_become_a_grid_without_loss(make, grid):
    data = wm.collect(make(), 3000, seed=0)
    codec = encode(data)
    assert codec.layout.tiles.grid == grid
    assert_same(through(codec, data), data.next_obs)


def test_a_walk_is_four_moves_wherever_it_happens():
    moves = encode(wm.collect(gym.make("SGANGrid2DRandomBackground-v0", controlled=False), 3000, seed=0)).moves
    assert (moves.single, moves.signature.moves) == (True, 1 + 3)  # north, east and west: it never slips backwards


def test_a_busy_grid_is_rewritten_cell_by_cell():
    frames = rng().integers(0, 3, (501, 4, 4), np.uint8)
    data = wm.Transitions.from_arrays(obs=frames[:-1], next_obs=frames[1:])
    codec = encode(data)
    assert (codec.moves.single, codec.moves.signature.moves) == (False, 1 + 6)
    assert_same(through(codec, data), data.next_obs)


@pytest.mark.parametrize("env_id", ["FrozenLake8x8-v1", "Taxi-v4", "Blackjack-v1"])
def test_discrete_states_come_back_exact(env_id):
    data = wm.collect(env_id, 5000, seed=0)
    assert_same(through(encode(data), data), data.next_obs)


def test_a_counter_that_resets_is_one_step_and_one_value():
    count = np.arange(3000) % 700
    options = encode(wm.Transitions.from_arrays(obs=count[:-1], next_obs=count[1:])).columns.options(0)
    assert (options.carry.tolist(), options.centre[0]) == ([1, 0], 1)


def test_constants_bounds_and_copies_come_back_exact():
    walk = np.cumsum(rng().normal(size=2001)).astype(np.float32) % 3
    obs = np.stack([np.full(2000, 0.1), walk[1:].clip(0.5, 2.5), walk[:-1].clip(0.5, 2.5)], axis=1, dtype=np.float32)
    data = wm.Transitions.from_arrays(obs=obs[:-1], next_obs=obs[1:])
    codec = encode(data)
    decoded = through(codec, data)
    assert codec.columns.formulas.columns.tolist() == [2]
    assert_same(decoded[:, [0, 2]], data.next_obs[:, [0, 2]])
    assert ((decoded[:, 1] == 2.5) == (data.next_obs[:, 1] == 2.5)).all()
    np.testing.assert_allclose(decoded, data.next_obs, atol=1e-5)


def test_what_a_network_sees_does_not_depend_on_units():
    data = wm.collect("CartPole-v1", 500, seed=0)
    units = np.array([1e-9, 1, 1e6, 3])
    seen = []
    for scale, shift in ((1.0, 0.0), (units, 100 * units)):
        scaled = wm.Transitions.from_arrays(
            obs=data.obs.astype(float) * scale + shift, next_obs=data.next_obs.astype(float) * scale + shift
        )
        codec = encode(scaled)
        _, inputs, condition = codec.read(scaled.obs, scaled.action)
        reals = codec.encode(condition, inputs, codec.layout.parse(scaled.next_obs))[0].reals
        known = Support.fit(codec, condition.cells, inputs).contains(codec, condition, inputs)
        seen.append((condition.numbers, reals, known))
    torch.testing.assert_close(*seen)


def test_a_bound_is_reached_only_from_nearby_and_only_if_it_recurs():
    obs = rng().uniform(-1, 0.5, (500, 2))
    next_obs = (obs + rng(1).uniform(-0.1, 0.1, obs.shape)).clip(-1, 1)
    next_obs[:, 1] = np.r_[1.0, rng(2).uniform(-0.5, 0.5, 499)]
    space = gym.spaces.Box(-1, 1, (2,), float)
    columns = encode(wm.Transitions.from_arrays(obs=obs, next_obs=next_obs, observation_space=space)).columns
    assert (columns.counts.tolist(), columns.options(0).centre[1]) == ([2, 1], -1)
    (allowed,) = columns.allowed(torch.tensor([[-0.95, 0.0], [0.95, 0.0]], dtype=torch.float64))
    assert allowed.tolist() == [[True, True], [True, False]]


def test_a_cell_that_differs_anywhere_is_unfamiliar_and_takes_the_nearest_tile():
    data = wm.collect("SGANGrid2D-v0", 500, seed=0)
    tiles, picture = encode(data).layout.tiles, np.zeros_like(data.obs[:1])
    picture[0, :4, :4], picture[0, 0, 0], picture[0, 7, 7] = 1, 0, 0.1
    tokens, exact = tiles.parse(picture)
    assert np.flatnonzero(~exact).tolist() == [0, 6]
    assert np.flatnonzero(tiles.write(tokens)[0, ::4, ::4]).tolist() == [0]
