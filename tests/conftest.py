import functools
import os
from pathlib import Path

import pytest
import torch

import worldmodels as wm

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def quick_model():
    """Briefly trained models, for tests of behaviour and not of accuracy."""

    @functools.cache
    def build(env_id, family):
        options = {} if family == "tabular" else {"steps": 60}
        return wm.fit(wm.collect(env_id, 2000, seed=0), family, seed=0, progress=False, **options)

    return build


@pytest.fixture(scope="session")
def public_data():
    if "WORLDMODELS_DATA" not in os.environ:
        pytest.skip("WORLDMODELS_DATA does not name the folder of public data")
    return Path(os.environ["WORLDMODELS_DATA"])
