"""Agents on disk, in SB3's own format. It holds pickles, so open only files that you trust."""

import contextlib
import importlib
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecNormalize

from worldmodels.control.settings import arguments_of
from worldmodels.data.randomness import seeded_globals
from worldmodels.storage.files import atomic_path


def save_agent(agent: BaseAlgorithm, path: str | Path) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        agent.save(file)


def copy_of(agent: BaseAlgorithm) -> BaseAlgorithm:
    """A copy that further training leaves alone. It has no env and no replay buffer."""
    agent.save(file := io.BytesIO())
    with seeded_globals(0):  # SB3 seeds the global generators on loading
        return type(agent).load(file, device="cpu")


def load_agent(path: str | Path) -> BaseAlgorithm:
    """Open an agent of any class in SB3 or sb3-contrib."""
    try:
        with zipfile.ZipFile(path) as archive:
            saved = json_to_data(archive.read("data").decode())
        ancestors = saved["policy_class"].__mro__
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a Stable-Baselines3 agent. Pass a file saved by `worldmodels train`."
        ) from error
    except ModuleNotFoundError as error:
        raise ValueError(f"The agent in {path} needs the module {error.name}. Install it.") from error

    def misfit(algorithm: type[BaseAlgorithm]) -> tuple[int, int]:
        # The file names only its policy, which several algorithms may share, but it also holds their settings.
        depths = [ancestors.index(policy) for policy in algorithm.policy_aliases.values() if policy in ancestors]
        absent = sum(-1 if name in saved else 1 for name in arguments_of(algorithm))
        return min(depths, default=len(ancestors)), absent

    # SB3 seeds the global generators on loading.
    with seeded_globals(0), Path(path).open("rb") as file:
        return min(_installed_algorithms(), key=misfit).load(file, device="cpu")


def load_normalizer(path: str | Path) -> VecNormalize:
    """Open what `VecNormalize.save` wrote. Its own `load` needs an env, and normalising does not."""
    with contextlib.suppress(pickle.UnpicklingError, EOFError):
        if isinstance(normalizer := pickle.loads(Path(path).read_bytes()), VecNormalize):
            return normalizer
    raise ValueError(f"{path} holds no VecNormalize. Pass the file written by VecNormalize.save.")


def _installed_algorithms() -> list[type[BaseAlgorithm]]:
    exported: list[Any] = []
    for package in ("stable_baselines3", "sb3_contrib"):
        with contextlib.suppress(ModuleNotFoundError):
            exported += vars(importlib.import_module(package)).values()
    return [item for item in exported if isinstance(item, type) and issubclass(item, BaseAlgorithm)]
