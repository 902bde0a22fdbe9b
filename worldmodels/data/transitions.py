"""A set of transitions, with the episodes they came from."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np

from worldmodels.data import batches, export, inference, summary
from worldmodels.data.arrays import link_arrays
from worldmodels.data.batches import Batch
from worldmodels.data.given import require_flat, with_given
from worldmodels.data.interleaving import UNORDERED, count_envs
from worldmodels.data.matching import in_terms_of
from worldmodels.data.spaces import as_batch, leaf_spaces, mask_space, require_same_spaces
from worldmodels.storage import container
from worldmodels.storage.manifest import stored

_ROW_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "episode", "is_start")
_MASKS = ("action_mask", "next_action_mask")
_LEAST_SPLIT_UNITS = 10
_FLAG = gym.spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]
_NUMBER = gym.spaces.Box(-np.inf, np.inf, (), np.float64)


@stored("description")
@dataclass(frozen=True, kw_only=True)
class Description:
    """What a source knows about its numbers."""

    obs_names: tuple[str, ...] = ()  # one per value, in the order of `batches.as_matrix`
    action_names: tuple[str, ...] = ()
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # a text column's labels, by their code
    frames: int = 0  # how many frames the last axis of `obs` stacks, oldest first; 0 if it is no stack
    source: str = ""  # what a reader kept of its files
    column_names: Mapping[str, str] = field(default_factory=dict)  # a table's names for "reward", "next_x" and so on
    report: tuple[tuple[str, str], ...] = ()  # how the source was read, as (topic, text)
    given: int = 0  # how many of the observation's last columns the world supplies, whatever the actions

    def name_obs(self, obs: Any) -> dict[str, Any]:
        """One observation by column name, with text labels in place of their codes."""
        return self._named(self.obs_names, obs)

    def name_action(self, action: Any) -> dict[str, Any]:
        """One action by column name, with text labels in place of their codes."""
        return self._named(self.action_names, action)

    def _named(self, names: tuple[str, ...], values: Any) -> dict[str, Any]:
        pairs = zip(names, np.ravel(values).tolist(), strict=False)
        return {name: self.labels[name][int(value)] if name in self.labels else value for name, value in pairs}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Transitions:
    """Rows of `(obs, action, reward, next_obs, terminated, truncated)`, batched as `gymnasium.vector` does.

    Rows that share an `episode` number are adjacent and follow each other in time.
    `is_start` marks the rows whose `obs` came from a reset.
    `action_mask` and `next_action_mask` are None, or bool (n, k): the legal actions at `obs` and at `next_obs`.
    k is `n` for Discrete actions and `sum(nvec)` for MultiDiscrete ones, as in sb3-contrib.
    """

    obs: Batch
    action: Batch
    reward: np.ndarray
    next_obs: Batch
    terminated: np.ndarray
    truncated: np.ndarray
    episode: np.ndarray
    is_start: np.ndarray
    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None = None
    description: Description = field(default_factory=Description)
    action_mask: np.ndarray | None = None
    next_action_mask: np.ndarray | None = None

    def __post_init__(self) -> None:
        leaf_spaces(self.observation_space)
        leaf_spaces(self.action_space, "action")
        require_flat(self.observation_space, self.description.given)
        checked = {
            # Real envs do overstep their Box now and then, and those rows are still the truth.
            "obs": as_batch(self.observation_space, self.obs, "obs", bounded=False),
            "next_obs": as_batch(self.observation_space, self.next_obs, "next_obs", bounded=False),
            "action": as_batch(self.action_space, self.action, "action"),
            "reward": as_batch(_NUMBER, self.reward, "reward", bounded=False),
            "episode": np.asarray(self.episode, np.int64),
        }
        for name in ("terminated", "truncated", "is_start"):
            checked[name] = as_batch(_FLAG, getattr(self, name), name)
        if (self.action_mask is None) != (self.next_action_mask is None):
            raise ValueError("action_mask and next_action_mask go together. Pass both, or neither.")
        if self.action_mask is not None:
            checked |= {name: as_batch(mask_space(self.action_space), getattr(self, name), name) for name in _MASKS}
        lengths = {(name, len(leaf)) for name, batch in checked.items() for leaf in batches.leaves(batch)}
        if len({length for _, length in lengths}) > 1:
            raise ValueError(f"Every field needs one row a transition, but the lengths are {sorted(lengths)}.")
        for name, batch in checked.items():
            object.__setattr__(self, name, batch)

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: Batch,
        next_obs: Batch = None,
        action: Batch = None,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        episode: Any = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
        time_limit: int | None = None,
        action_mask: Any = None,
        next_action_mask: Any = None,
        given: Any = None,
    ) -> Self:
        """Build a data set from arrays with one row a transition. Missing spaces are inferred.

        An episode ends at a flag, at a new `episode` id (ids may interleave), and wherever a row's
        `next_obs` is not the next row's `obs`. Without `next_obs`, the episode's next row is used, as in a table.
        The time limit defaults to the longest episode, and -1 means none. `given` has a row for each row of `obs`, with
        what the world supplies and nobody controls; its columns are appended to the observation.
        """
        if given is not None:
            obs, next_obs, count = with_given(obs, next_obs, given, episode)
            data = cls.from_arrays(
                obs=obs,
                next_obs=next_obs,
                action=action,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                episode=episode,
                observation_space=observation_space,
                action_space=action_space,
                time_limit=time_limit,
                action_mask=action_mask,
                next_action_mask=next_action_mask,
            )
            return dataclasses.replace(data, description=dataclasses.replace(data.description, given=count))
        if next_obs is None:
            flags = {"terminated": terminated, "truncated": truncated, "episode": episode}
            masks = {"action_mask": action_mask, "next_action_mask": next_action_mask}
            steps, links = link_arrays({"obs": obs, "action": action, "reward": reward} | flags | masks)
            spaces: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
            data = cls.from_arrays(**steps, **spaces, time_limit=time_limit)
            return data._reporting(links.warnings, *summary.count_lines(links.counts))
        if observation_space is None:
            observation_space = inference.infer_space(obs, next_obs)
        obs = as_batch(observation_space, obs, "obs", bounded=False)
        rows = batches.size(obs)
        if rows == 0:
            raise ValueError("The arrays hold no transitions. Pass at least one row.")
        if action is None:
            action, action_space = np.zeros(rows, np.int64), action_space or gym.spaces.Discrete(1)
        data = cls(
            obs=obs,
            next_obs=next_obs,
            action=action,
            reward=np.zeros(rows) if reward is None else reward,
            terminated=np.zeros(rows, bool) if terminated is None else terminated,
            truncated=np.zeros(rows, bool) if truncated is None else truncated,
            episode=np.zeros(rows) if episode is None else inference.number_by_appearance(episode),
            is_start=np.zeros(rows, bool),
            observation_space=observation_space,
            action_space=inference.infer_space(action, bounded=True) if action_space is None else action_space,
            action_mask=action_mask,
            next_action_mask=next_action_mask,
        )
        description = Description(frames=inference.stacked_frames(data.obs, data.next_obs))
        data = dataclasses.replace(data, description=description)._in_episodes(episode is not None, time_limit)
        return data if data.is_start.any() or time_limit else data._reporting([UNORDERED])

    def _in_episodes(self, has_ids: bool, time_limit: int | None) -> Self:
        """These rows, which hold their ids in `episode`, grouped into episodes."""
        data, envs = self, 1 if has_ids else count_envs(self.obs, self.next_obs, self.terminated | self.truncated)
        if envs > 1:
            data = dataclasses.replace(data, episode=np.arange(len(data)) % envs)
        if (np.diff(data.episode) < 0).any():
            data = dataclasses.replace(data, **data._take(np.argsort(data.episode, kind="stable")))
            envs = count_envs(data.obs, data.next_obs, data.terminated | data.truncated) if has_ids else envs
        is_start = np.r_[True, (np.diff(data.episode) != 0) | (data.terminated | data.truncated)[:-1]]
        first = is_start | ~np.r_[False, data._continues()[:-1]]
        # With ids, a break inside an episode is a gap in the log; without, it is the only sign of a reset.
        is_start = (is_start if has_ids else first) & (envs > 0)
        longest = int(np.bincount(np.cumsum(is_start)).max()) if envs else None
        limit = inference.choose_time_limit(time_limit, longest)
        return dataclasses.replace(data, episode=np.cumsum(first) - 1, is_start=is_start, time_limit=limit)

    def _reporting(self, notes: list[str], *lines: tuple[str, str]) -> Self:
        for note in notes:
            warnings.warn(f"from_arrays: {note}", stacklevel=3)
        report = (*lines, *(("warning", note) for note in notes))
        return dataclasses.replace(self, description=dataclasses.replace(self.description, report=report))

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """The rows picked by a slice, a mask or indices. Rows that were not neighbours are not joined."""
        index = np.atleast_1d(np.arange(len(self))[rows])
        picked = self._take(index)
        breaks = (np.diff(index) != 1) | (np.diff(picked["episode"]) != 0)
        picked["episode"] = np.r_[0, np.cumsum(breaks)][: len(index)]
        return dataclasses.replace(self, **picked)

    def __add__(self, other: Transitions) -> Self:
        """Both data sets, matched by column name, in spaces that hold both.

        If only one has action masks, the sum has none, and a warning says so.
        """
        if not isinstance(other, Transitions):
            return NotImplemented
        second = in_terms_of(self, other)
        first = in_terms_of(second if self.description.obs_names else other, self)  # `second` has the shared codes
        require_same_spaces(first, second, "the first data set", "the second")
        if first.description.labels != second.description.labels:
            raise ValueError("The two data sets have text labels in different columns. Read the same columns of both.")
        joined = {name: batches.concatenate([getattr(first, name), getattr(second, name)]) for name in _ROW_FIELDS}
        joined["episode"] = np.r_[first.episode, second.episode + first.episode.max(initial=-1) + 1]
        parts = [part for part in (first, second) if len(part)] or [first]
        if len(masked := {part.action_mask is not None for part in parts}) > 1:
            # Calling every action legal in the other rows would teach a model wrong masks.
            warnings.warn("Only one of the two data sets has action masks, so their sum has none.", stacklevel=2)
        for name in _MASKS:
            joined[name] = np.concatenate([getattr(part, name) for part in parts]) if all(masked) else None
        limits = (first.time_limit, second.time_limit)
        return dataclasses.replace(
            first,
            **joined,
            observation_space=inference.widen(first.observation_space, second.observation_space),
            description=dataclasses.replace(
                first.description, report=first.description.report + second.description.report
            ),
            action_space=inference.widen(first.action_space, second.action_space),
            time_limit=None if None in limits else max(filter(None, limits)),
        )

    def split(self, fraction: float = 0.1, *, seed: int | None = None) -> tuple[Self, Self]:
        """`(rest, held_out)`, with about `fraction` held out: whole episodes, or blocks of time where those are few."""
        held_out = self.held_out_rows(fraction, np.random.default_rng(seed))
        return self[~held_out], self[held_out]

    def held_out_rows(self, fraction: float, rng: np.random.Generator) -> np.ndarray:
        """The mask behind `split`. For one seed, an episode keeps its place in the draw when more are added."""
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, got {fraction}.")
        if len(self) < 2:
            raise ValueError(f"Cannot split {len(self)} transition(s) in two. Collect more.")
        unit = self.episode
        if len(np.unique(unit)) < _LEAST_SPLIT_UNITS or np.bincount(unit).max() > len(self) / 2:
            blocks = min(len(self), max(2 * _LEAST_SPLIT_UNITS, round(2 / min(fraction, 1 - fraction))))
            unit = np.arange(len(self)) * blocks // len(self)
        sizes = np.bincount(unit)
        order = rng.random(len(sizes)).argsort()
        order = order[sizes[order] > 0]
        count = np.abs(np.cumsum(sizes[order])[:-1] - fraction * len(self)).argmin() + 1
        return np.isin(unit, order[:count])

    def save(self, path: str | Path) -> None:
        """Write one file, atomically. A `next_obs` that is the next row's `obs` is not stored again."""
        content = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        ends = ~self._continues()
        container.write(path, "data set", content | {"next_obs": batches.take(self.next_obs, ends), "ends": ends})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        def build(content: dict[str, Any]) -> Any:
            next_obs = batches.map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), content["obs"])
            batches.put(next_obs, content.pop("ends"), content["next_obs"])
            return cls(**content | {"next_obs": next_obs})

        loaded: Self = container.read(path, "data set", build)
        return loaded

    def to_frame(self, library: Literal["pandas", "polars"] = "pandas") -> Any:
        """A data frame with a row for each transition, under the table's own column names and labels."""
        return export.to_frame(self, library)

    def __repr__(self) -> str:
        return summary.summarise(self)

    def _take(self, rows: np.ndarray) -> dict[str, Any]:
        names = _ROW_FIELDS if self.action_mask is None else _ROW_FIELDS + _MASKS
        return {name: batches.take(getattr(self, name), rows) for name in names}

    def _continues(self) -> np.ndarray:
        """Whether each row's `next_obs` is the following row's `obs`."""
        same = batches.rows_equal(batches.take(self.next_obs, slice(-1)), batches.take(self.obs, slice(1, None)))
        return np.append(same, False)[: len(self)]
