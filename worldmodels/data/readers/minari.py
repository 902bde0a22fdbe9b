"""A Minari data set, as transitions."""

import json
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.inference import infer_space, widen
from worldmodels.data.spaces import as_batch, leaf_spaces
from worldmodels.data.transitions import Transitions

_LEAST_TIES = 3


def read_minari(id_or_path: str | Path) -> Transitions:
    """Read a Minari data set by its folder, or by the id of one that is on this machine. Nothing is downloaded."""
    try:
        import h5py  # noqa: F401 (Minari would import it later, and less helpfully)
        import minari
        from minari.dataset.minari_storage import is_image_space
    except ImportError as error:
        raise ImportError(
            'Reading Minari data needs its reader. Install it with: pip install "minari[hdf5]"'
        ) from error
    roots = Path(id_or_path), minari.storage.get_dataset_path() / id_or_path
    folder = next((f for root in roots for f in (root / "data", root) if (f / "metadata.json").is_file()), None)
    if folder is None:
        raise FileNotFoundError(
            f"{id_or_path} is neither a Minari folder nor the id of a local data set. "
            f"Check the path, or fetch it with: minari download {id_or_path}"
        )
    try:
        metadata = json.loads((folder / "metadata.json").read_text())
        if not {"observation_space", "action_space"} <= set(metadata):
            # Minari would find them by importing and running the env that the file names.
            raise ValueError("its metadata does not state its spaces")
        dataset = minari.MinariDataset(folder)
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode)]
        if not episodes:
            raise ValueError("it holds no steps")
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise ValueError(
            f"Cannot read the Minari data set {id_or_path} ({error}). Download or save it again."
        ) from error
    images = filter(is_image_space, leaf_spaces(dataset.observation_space).values())
    if metadata.get("jpeg_encoding", True) and any(images):
        warnings.warn(
            f"{id_or_path} stores its images as JPEG, which is lossy, so a model will learn their artefacts too. "
            "For exact images, record it again with jpeg_encoding=False.",
            stacklevel=2,
        )
    lengths = list(map(len, episodes))
    declared = dataset.env_spec.max_episode_steps if dataset.env_spec else None
    # Minari also marks as truncated an episode in which the recording stopped, so only a tie shows a tighter limit.
    cut = [len(episode) for episode in episodes if episode.truncations[-1] and not episode.terminations[-1]]
    limit = max(lengths) if cut.count(max(lengths)) >= _LEAST_TIES else max(*lengths, declared or 0)

    def joined(name: str, space: gym.Space, rows: slice = slice(None)) -> Any:
        parts = (as_batch(space, getattr(episode, name), name, bounded=False) for episode in episodes)
        return batches.concatenate(batches.take(part, rows) for part in parts)

    action = joined("actions", dataset.action_space)
    return Transitions.from_arrays(
        obs=joined("observations", dataset.observation_space, slice(-1)),
        next_obs=joined("observations", dataset.observation_space, slice(1, None)),
        action=action,
        reward=np.concatenate([episode.rewards for episode in episodes]),
        terminated=np.concatenate([episode.terminations for episode in episodes]),
        truncated=np.concatenate([episode.truncations for episode in episodes]),
        episode=np.repeat(np.arange(len(episodes)), lengths),
        observation_space=dataset.observation_space,
        action_space=_holding(dataset.action_space, action),
        time_limit=limit,
    )


def _holding(space: gym.Space, action: Any) -> gym.Space:
    """Logged actions are often those from before the env clipped them, and so lie outside its Box."""
    if not isinstance(space, gym.spaces.Box):
        return space
    return widen(space, infer_space(action, bounded=True)) if action.dtype.kind == "f" else space
