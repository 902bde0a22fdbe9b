"""The seams that let the package grow."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import check_contract, fit, rng

import worldmodels as wm
from worldmodels.families import FAMILIES
from worldmodels.families.neural import NeuralFamily
from worldmodels.families.objectives import Likelihood
from worldmodels.storage.manifest import MANIFEST
from worldmodels.training.optimiser import MOMENTUM, Optimiser

PACKAGE = Path(wm.__file__).parent


class Gaussian(NeuralFamily):
    """A whole family, as it would stand in a file of its own."""

    name, components, has_likelihood = "gaussian", 1, True

    def objective(self, generator, context):
        return Likelihood([Optimiser(generator, context.learning_rate(times_width=0.64), MOMENTUM)])


@pytest.mark.parametrize("env_id", ["SGANGrid2D-v0", "FrozenLake-v1", "Pendulum-v1"])
def test_a_new_family_is_one_class_and_one_registry_line(env_id, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "gaussian", Gaussian())
    data = wm.collect(env_id, 1000, seed=0)
    fit(data, init=fit(data, "gaussian", steps=20), steps=20).save(tmp_path / "model")
    model = wm.load_model(tmp_path / "model")
    check_contract(model, env_id)
    assert model.family == "gaussian"
    assert np.isfinite(model.log_prob(data.obs, data.action, data.next_obs)).all()


def test_no_familys_name_is_compared_outside_the_families():
    names = "|".join(FAMILIES)
    comparison = re.compile(rf'(==|!=|\bin) \(?"({names})"|"({names})" (==|!=|in)\b')
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name not in ("families", "cli", "benchmarks")]
    assert len(files) > 50
    assert [path.name for path in files if comparison.search(path.read_text())] == []


def test_a_file_names_only_what_the_manifest_and_the_manual_list(quick_model, tmp_path):
    quick_model("SGANGrid2D-v0", "sgan").save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        header, arrays = archive.read("header.json").decode(), archive.namelist()
    assert json.loads(header)["version"] == 2
    assert {"codec", "moves"} <= set(re.findall(r'"record": "(.*?)"', header)) <= set(MANIFEST)
    assert "dynamics/codec/inputs/centre.npy" in arrays
    manual = (Path(__file__).parents[1] / "docs" / "formats.md").read_text()
    assert [kind for kind in MANIFEST if f"| `{kind}` |" not in manual] == []


def test_new_defaults_do_not_change_a_saved_model(quick_model, tmp_path, monkeypatch):
    model = quick_model("Pendulum-v1", "density")
    model.save(tmp_path / "model")
    for part in (model.dynamics.architecture.generator, model.dynamics.codec.inputs):
        defaults = type(part).__init__
        monkeypatch.setattr(defaults, "__kwdefaults__", dict.fromkeys(defaults.__kwdefaults__ or (), 0.1))
        monkeypatch.setattr(defaults, "__defaults__", tuple(0.1 for _ in defaults.__defaults__ or ()))
    step = model.experience.examples[:2]
    assert (
        wm.load_model(tmp_path / "model").sample(*step, rng()).next_obs == model.sample(*step, rng()).next_obs
    ).all()
