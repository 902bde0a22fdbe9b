"""`WorldModel.forecast`: the one rollout, from a known past and under set actions."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.arguments import require_count
from worldmodels.data.batches import Batch
from worldmodels.data.matching import matched_to
from worldmodels.data.spaces import as_batch, one_row
from worldmodels.data.transitions import Transitions
from worldmodels.model.forecast import Forecast
from worldmodels.model.rollout import Rollout
from worldmodels.model.state import State, begin, given_of, recall

if TYPE_CHECKING:
    from worldmodels.model.world_model import WorldModel

_MOST_BYTES = 8 << 30


class _Antithetic(np.random.Generator):
    """Neighbouring paths get opposite noise. Each is still a fair draw, and their mean is far steadier."""

    def standard_normal(self, *args: Any, **options: Any) -> Any:
        return _paired(super().standard_normal(*args, **options), -1, options)

    def standard_exponential(self, *args: Any, **options: Any) -> Any:
        return _paired(super().standard_exponential(*args, **options), 1, options)


def _paired(noise: np.ndarray, sign: int, options: dict[str, Any]) -> np.ndarray:
    if "out" in options:  # the compiled step's own arrays, which have a row for each path
        noise[1::2] = sign * noise[:-1:2]
    return noise


def forecast(model: WorldModel, past: Any, actions: Batch, given: Any, draws: int, seed: int | None) -> Forecast:
    actions, rng = as_batch(model.action_space, actions, "actions", bounded=False), _Antithetic(np.random.PCG64(seed))
    if not (steps := batches.size(actions)):
        raise ValueError("actions is empty. Pass one action for each step to come.")
    require_count("draws", draws, most=_MOST_BYTES // (steps * (batches.row_bytes(model.experience.starts) + 10)))
    state, past_obs, past_actions = _present(model, past, draws, rng)
    if model.memory is not None:  # a pair must also follow one member
        state = state.take(np.arange(draws) // 2 * 2)
    if given is not None:
        given = np.broadcast_to(_checked_given(model, given, steps), (draws, steps, model.description.given))
    elif model.replay is not None:
        state = state._replace(place=model.replay.find(given_of(model, state.obs), rng, vaguely=True))
    obs, reward, terminated, known = paths(
        model, state, batches.map_leaves(lambda leaf: np.broadcast_to(leaf, (draws, *leaf.shape)), actions), given, rng
    )
    return Forecast(
        obs=obs,
        reward=reward,
        terminated=terminated,
        known=known,
        actions=actions,
        past_obs=past_obs,
        past_actions=past_actions,
        observation_space=model.observation_space,
        action_space=model.action_space,
        description=model.description,
    )


def paths(
    model: WorldModel,
    state: State,
    actions: Batch,
    given: np.ndarray | None,
    rng: np.random.Generator,
    kept: Any = None,
) -> tuple[Batch, np.ndarray, np.ndarray, np.ndarray]:
    """Next observations, rewards, ends and `known`. These, `actions` and `given` are all (copies, steps, ...).

    `kept` may list the only steps whose observations are wanted.
    """
    shape = batches.leaves(actions)[0].shape[:2]
    places = {step: place for place, step in enumerate(range(shape[1]) if kept is None else kept)}
    obs = batches.map_leaves(lambda leaf: np.empty((shape[0], len(places), *leaf.shape[1:]), leaf.dtype), state.obs)
    reward, terminated, known = np.zeros(shape), np.ones(shape, bool), np.ones(shape, bool)
    rollout = Rollout.starting_at(model, state, steps=shape[1])
    turns = rollout.run(lambda turn: batches.take(actions, (turn.rows, turn.index)), rng, given)
    for step in range(shape[1]):
        for turn, outcome in itertools.islice(turns, 1):  # none, once every path has ended
            reward[turn.rows, step], terminated[turn.rows, step], known[turn.rows, step] = outcome[1:]
        if step in places:
            batches.put(obs, np.s_[:, places[step]], rollout.obs)
    return obs, reward, terminated, known


def _is_logged_start(model: WorldModel, obs: Batch) -> bool:
    return bool((batches.as_matrix(model.experience.starts) == batches.as_matrix(obs)).all(axis=1).any())


def _present(model: WorldModel, past: Any, draws: int, rng: np.random.Generator) -> tuple[State, Batch, Batch]:
    """A state for each draw, and the observations and actions that led there."""
    if not isinstance(past, Transitions):
        obs = as_batch(model.observation_space, one_row(model.observation_space, past), "past", bounded=False)
        at_start = model.memory is not None and _is_logged_start(model, obs)
        state = begin(model, batches.copy(batches.repeat(obs, draws)), rng, at_start=at_start)
        return state, obs, batches.take(model.experience.examples[1], slice(0))
    if not len(past):
        raise ValueError("past holds no steps. Pass the latest steps of an episode, or one observation.")
    past = matched_to(model, past[past.episode == past.episode[-1]], "the past")
    seen = batches.concatenate([past.obs, batches.take(past.next_obs, [-1])])
    return recall(model, past, np.full(draws, len(past)), rng), seen, past.action


def _checked_given(model: WorldModel, given: Any, steps: int) -> np.ndarray:
    count, names = model.description.given, model.description.obs_names
    if not count:
        raise ValueError("This model has no given columns. Leave given out, or name them as you read the log.")
    if hasattr(given, "columns") and names and set(names[-count:]) <= set(given.columns):  # a frame goes by its names
        given = given[list(names[-count:])]
    values = np.asarray(given, np.float64)
    if (
        values.shape not in ((steps, count), (steps,) * (count == 1))
        or not np.isfinite(values).all()
        or not values.ndim
    ):
        raise ValueError(
            f"given needs a finite value of {', '.join(names[-count:]) or 'each given column'} for each of the "
            f"{steps:,} steps, in shape ({steps}, {count}); got shape {values.shape}."
        )
    return values.reshape(steps, count)
