"""Real and imagined episodes side by side: a GIF of pictures, a plot of anything else."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.masks import mask_reader
from worldmodels.data.matching import matched_to
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import observed_row, require_same_spaces, single
from worldmodels.data.transitions import Transitions
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, plain, save_figure
from worldmodels.evaluation.features import column_names
from worldmodels.model.forecasting import paths
from worldmodels.model.state import given_of, recall
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.env import LearnedTransitionEnv
from worldmodels.simulation.pictures import is_picture, to_rgb
from worldmodels.storage.files import atomic_path

_PANEL, _MARGIN, _CAPTION = 160, 6, 18


def side_by_side(
    model: WorldModel, real: gym.Env, *, policy: Any = None, imagined: int = 3, steps: int = 100, seed: int | None = 0
) -> list[Batch]:
    """The observations of one real episode, then of `imagined` ones from its start. Random actions are shared."""
    require_same_spaces(model, real, "the model", "the real env")
    action_seed, *env_seeds = spawn_seeds(seed, imagined + 2)
    episodes: list[Batch] = []
    for env, env_seed in zip([real, *[LearnedTransitionEnv(model)] * imagined], env_seeds, strict=True):
        options = {"obs": single(model.observation_space, episodes[0])} if episodes else None
        with seeded_globals(action_seed):
            act = PolicyRunner(policy, model, seed=action_seed)
            episodes.append(_play(env, *env.reset(seed=env_seed, options=options), act, steps))
    return episodes


def beside_the_log(
    model: WorldModel, data: Transitions, *, imagined: int = 3, steps: int = 100, seed: int | None = 0
) -> list[Batch]:
    """The same for a stretch of a log, whose actions and given columns are replayed."""
    data, rng = matched_to(model, data, "the data"), np.random.default_rng(seed)
    rows = np.flatnonzero(data.episode == data.episode[rng.integers(len(data))])
    rows = rows[rng.integers(max(1, len(rows) - steps + 1)) :][:steps]
    later, given = np.tile(rows, (imagined, 1)), given_of(model, data.next_obs)
    state, actions = recall(model, data, later[:, 0], rng), batches.take(data.action, later)
    obs, _, terminated, _ = paths(
        model.with_task(unknown="flag"), state, actions, None if given is None else given[later], rng
    )
    drawn = (batches.take(obs, np.s_[index, : np.count_nonzero(~ends) + 1]) for index, ends in enumerate(terminated))
    return [
        batches.concatenate([batches.take(data.obs, rows[:1]), path])
        for path in (batches.take(data.next_obs, rows), *drawn)
    ]


def default_suffix(model: WorldModel) -> str:
    return ".gif" if is_picture(model.observation_space) else ".png"


def save_rollouts(episodes: list[Batch], model: WorldModel, path: str | Path, *, simulated: bool = False) -> None:
    """A GIF if `path` ends in .gif, else a plot against time. `simulated` labels footage that no camera took."""
    if Path(path).suffix.lower() != ".gif":
        save_figure(_plot(episodes, model), path)
        return
    if not is_picture(model.observation_space):
        raise ValueError(f"These observations are not pictures, so {path} cannot be a GIF. Name a .png file.")
    real_label = "simulated" if simulated else "real"
    frames = [_frame(episodes, step, model, real_label) for step in range(max(map(len, episodes)))]
    with atomic_path(path) as scratch:
        frames[0].save(scratch, save_all=True, append_images=frames[1:], duration=200, loop=0)


def _play(env: gym.Env, obs: Any, info: dict[str, Any], act: PolicyRunner, steps: int) -> Batch:
    seen, ended, read_masks = [], False, mask_reader(env, info)
    while True:
        row = observed_row(env.observation_space, obs)
        seen.append(row)
        if ended or len(seen) > steps:
            return batches.concatenate(seen)
        action = act(row, masks=read_masks(info) if read_masks else None)
        obs, _, terminated, truncated, info = env.step(single(env.action_space, action))
        ended = terminated or truncated


def _frame(episodes: list[np.ndarray], step: int, model: WorldModel, real_label: str) -> Image.Image:
    pictures = [Image.fromarray(to_rgb(episode[min(step, len(episode) - 1)], model)) for episode in episodes]
    zoom = max(1, _PANEL // pictures[0].width)
    width, height = zoom * pictures[0].width, zoom * pictures[0].height
    frame = Image.new("RGB", (len(pictures) * (width + _MARGIN) + _MARGIN, height + _CAPTION + _MARGIN), "white")
    for index, (picture, episode) in enumerate(zip(pictures, episodes, strict=True)):
        left = _MARGIN + index * (width + _MARGIN)
        frame.paste(picture.resize((width, height), Image.Resampling.NEAREST), (left, _CAPTION))
        state = f"step {step}" if step < len(episode) - 1 else "ended"
        ImageDraw.Draw(frame).text((left, 3), f"{'imagined' if index else real_label}, {state}", fill="black")
    return frame


def _plot(episodes: list[Batch], model: WorldModel) -> Figure:
    series = [batches.as_matrix(episode) for episode in episodes]
    names = column_names(model)
    # With too many numbers to name, show those that move the most.
    shown = list(range(len(names))) or np.argsort(-np.concatenate(series).std(axis=0))[:6].tolist()
    figure = Figure(figsize=(8, 1.2 + 1.5 * len(shown)), layout="constrained")
    axes = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for ax, column in zip(axes, shown, strict=True):
        for index, values in enumerate(series[1:]):
            ax.plot(values[:, column], color=MODEL_COLOUR, alpha=0.7, linewidth=1, label=None if index else "imagined")
        ax.plot(series[0][:, column], "--", color=REAL_COLOUR, linewidth=2, label="real")
        ax.set_ylabel(plain(names[column]) if names else f"value {column}")
    axes[0].legend()
    axes[-1].set_xlabel("step")
    return figure
