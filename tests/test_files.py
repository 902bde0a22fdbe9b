import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, rows_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import worldmodels as wm
from worldmodels.storage import container
from worldmodels.storage.container import FileFormatError

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


def rewrite(source, target, **members):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            change = members.get(name.split(".")[0].replace("obs", "first"), lambda content: content)
            new.writestr(name, change(old.read(name)))
    return target


def with_header(**changes):
    return lambda content: json.dumps(json.loads(content) | changes)


@pytest.fixture
def saved(tmp_path):
    wm.collect("CartPole-v1", 100, seed=0).save(tmp_path / "data")
    return tmp_path / "data"


def test_each_observation_is_stored_once(saved):
    with zipfile.ZipFile(saved) as archive:
        arrays = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist() if name.endswith(".npy")]
    episodes = wm.Transitions.load(saved).is_start.sum()
    assert sum(len(array) for array in arrays if array.shape[1:] == (4,)) == 100 + episodes


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch, failure):
    def fail(*_):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        wm.collect("CartPole-v1", 10).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["labels.wmd", "columns.wm"]), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_damaged_file_gives_the_same_content_or_one_line(tmp_path, name, place, flip):
    def content(path):
        if name.endswith(".wmd"):
            return rows_of(wm.Transitions.load(path))
        return wm.load_model(path).dynamics.weights

    damaged = bytearray((FIXTURES / name).read_bytes())
    at = int(place * len(damaged))
    damaged[at] ^= flip
    (tmp_path / name).write_bytes(damaged if flip % 4 else damaged[:at])
    try:
        assert_same(content(tmp_path / name), content(FIXTURES / name))
    except FileFormatError as error:
        message = str(error)
    else:
        return
    assert name in message
    assert "\n" not in message


def test_the_wrong_file_is_named(saved, tmp_path):
    with pytest.raises(FileFormatError, match=r"is a data set, not a model.*Transitions\.load"):
        wm.load_model(saved)
    with pytest.raises(FileFormatError, match="Upgrade"):
        wm.Transitions.load(rewrite(saved, tmp_path / "new", header=with_header(version=container.FORMAT_VERSION + 1)))
    with pytest.raises(FileNotFoundError, match="absent"):
        wm.load_model(tmp_path / "absent")


def test_pickles_and_named_code_are_never_run(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    (tmp_path / "pickled").write_bytes(pickle.dumps(Trap()))
    objects = io.BytesIO()
    np.save(objects, np.array([Trap()]))
    paths = [
        tmp_path / "pickled",
        rewrite(saved, tmp_path / "objects", first=lambda _: objects.getvalue()),
        rewrite(saved, tmp_path / "named", header=with_header(content={"record": "os.system", "fields": {}})),
    ]
    for path in paths:
        with pytest.raises(FileFormatError, match=path.name):
            wm.Transitions.load(path)
    assert not (tmp_path / "sprung").exists()


def test_a_small_file_cannot_claim_huge_arrays_or_deep_nesting(saved, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(FileFormatError, match="declares the shape"):
        wm.Transitions.load(rewrite(saved, tmp_path / "huge", first=lambda _: header.getvalue()))
    with pytest.raises(FileFormatError, match="nests deeper"):
        wm.Transitions.load(
            rewrite(saved, tmp_path / "deep", header=with_header(content=json.loads("[" * 99 + "]" * 99)))
        )
