"""Files written by commit 23941ae, beside the means, spreads and likelihoods that its own code gave for them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, rng, rows_of

import worldmodels as wm
from worldmodels.data import batches

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
MODELS = sorted(path.stem for path in FOLDER.glob("*.wm"))


def assert_same_distribution(drawn, expected):
    values = batches.as_matrix(drawn).reshape(3, batches.size(drawn) // 3, -1)
    mean, spread = values.mean(axis=1), values.std(axis=1)
    # Five standard errors of the difference, and a little for rounding.
    tolerance = 5 * np.sqrt(2 / values.shape[1]) * np.maximum(spread, expected[1]) + 1e-5 + 1e-5 * np.abs(mean)
    assert (np.abs(mean - expected[0]) <= tolerance + 0.01 * (values.shape[2] > 200)).all()
    squares = np.square(values - mean[:, None]).sum(axis=2)
    tolerance = 5 * np.sqrt(2 / values.shape[1]) * squares.std(axis=1) + 1e-3 * squares.mean(axis=1) + 1e-3
    assert (np.abs(squares.mean(axis=1) - np.square(expected[1]).sum(axis=1)) <= tolerance).all()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_draws_from_the_same_distribution(name):
    model = wm.load_model(FOLDER / f"{name}.wm").with_task(unknown="flag")
    examples = model.experience.examples
    step = batches.take(examples[:2], np.linspace(0, batches.size(examples) - 1, 3).astype(int))
    draws = 2000 if "paper" in name or "camera" in name else 20_000
    assert_same_distribution(tuple(model.sample(*batches.repeat(step, draws), rng())), EXPECTED[f"{name}/draws"])
    assert_same_distribution(model.sample_raw(*batches.repeat(step, 2000), rng()), EXPECTED[f"{name}/raw"])
    if f"{name}/log_prob" in EXPECTED:
        stated = model.log_prob(*batches.take(examples, slice(40)))
        np.testing.assert_allclose(stated, EXPECTED[f"{name}/log_prob"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_survives_being_saved_again(name, tmp_path):
    model = wm.load_model(FOLDER / f"{name}.wm")
    model.save(tmp_path / "again")
    step = batches.take(model.experience.examples[:2], slice(8))
    assert_same(tuple(wm.load_model(tmp_path / "again").sample(*step, rng())), tuple(model.sample(*step, rng())))


def test_a_model_keeps_its_names_labels_and_rules():
    model = wm.load_model(FOLDER / "history.wm")
    assert (model.family, model.unknown, model.time_limit) == ("density", "flag", 599)
    assert model.description.obs_names == ("temp", "mode", "temp[t-1]", "mode[t-1]", "act[t-1]")
    assert model.description.labels["act[t-1]"] == ("heat", "rest")


def test_data_sets_open_whole():
    data = wm.Transitions.load(FOLDER / "labels.wmd")
    expected = [0, 1, 2, 1], [1, 0, 0, 1], [0.0, 1.5, -1.0, 0.0], [1, 2, 0, 0], [False, False, True, False]
    assert [column.tolist() for column in rows_of(data)[:5]] == list(expected)
    assert data.description.name_obs(2) == {"state": "worn"}
    assert (data.time_limit, data.episode.tolist()) == (3, [0, 0, 0, 1])
    history, video = (wm.Transitions.load(FOLDER / f"{name}.wmd") for name in ("history", "video"))
    assert_same(history.next_obs[:, 2:4], history.obs[:, :2])
    assert (len(history), len(video), video.description.frames) == (599, 30, 2)
    assert_same(video.next_obs[..., 0], video.obs[..., 1])
