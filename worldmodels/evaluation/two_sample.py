"""Can a classifier tell real steps and paths from imagined ones, and by which columns?"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from worldmodels.codecs.regression import LinearBaseline
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.signals import Signals
from worldmodels.model.experience import Stretches
from worldmodels.model.rollout import Rollout, Turn, following
from worldmodels.model.state import advance, given_of, recall
from worldmodels.model.world_model import WorldModel
from worldmodels.scores import energy_score

PATH_STEPS = 20
_DRAWS, _LAGS, _FOLDS, _LEAST_ROWS, _MOST_PATHS, _MOST_CONTEXT = 8, 3, 4, 40, 500, 24
_BLUR = 0.1  # of a step's spread, added to both sides; a nearly exact model is told apart only by what nobody minds
_REACTIVE = 0.03  # the share of an action's variance that the state may explain, for it to be replayed elsewhere


class TwoSample(NamedTuple):
    """Areas under the ROC curve on rows that the classifier has not seen: 0.5 is chance, and 1 is always right."""

    auc: float
    columns: dict[str, float]  # from each column alone
    rows: int

    def exceeds(self, level: float) -> bool:
        """Whether the AUC is over `level`, and over chance by four standard errors."""
        return bool(self.auc > max(level, 0.5 + 4 / np.sqrt(6 * self.rows)))

    @property
    def giveaways(self) -> str:
        ranked = sorted(self.columns, key=lambda name: -self.columns[name])[:3]
        return ", ".join(name for name in ranked if self.columns[name] - 0.5 >= (self.columns[ranked[0]] - 0.5) / 2)


class StepTest(NamedTuple):
    with_past: TwoSample  # the classifier also sees the steps before
    without_past: TwoSample
    relative_error: float  # the energy score, over that of "nothing changes"
    remembers: bool  # whether the model has a memory


def compare_steps(model: WorldModel, real: Stretches, rng: np.random.Generator) -> StepTest | None:
    """Each real step against one drawn from the same state and action, so it holds under any logging policy."""
    if (count := len(real.reward)) < _LEAST_ROWS:
        return None
    signals = Signals(model, real.obs)
    moved, drawn = signals.changes(real.obs, real.next_obs), []
    for draw in range(_DRAWS + 1):
        if draw < 2:  # the draw that is judged follows other members of an ensemble than those that judge it
            state = recall(model, real, np.arange(count), rng)
        outcome = advance(model, state, real.action, rng, given=given_of(model, real.next_obs))[0]
        drawn.append(np.c_[signals.changes(real.obs, outcome.next_obs), outcome.reward, outcome.terminated])
    truth, draws = np.c_[moved, real.reward, real.terminated], np.stack(drawn, axis=1)
    unit = np.where(truth.std(axis=0) > 0, truth.std(axis=0), np.abs(truth).max(axis=0).clip(1e-9))
    unit = np.maximum(unit, 1e-3 * np.abs(truth).mean(axis=0))  # a clock's steps differ only by rounding
    # The other draws say where a step should fall, and how widely.
    centre, spread = draws[:, 1:].mean(axis=1), np.hypot(draws[:, 1:].std(axis=1), _BLUR * unit)
    errors = np.tanh(
        (np.stack([truth, draws[:, 0]]) + _BLUR * unit * rng.normal(size=(2, *truth.shape)) - centre) / spread / 2
    )
    action, past, linked = batches.as_matrix(real.action), [], np.ones(count, bool)
    for lag in range(_LAGS):
        linked &= np.roll(np.diff(real.episode, prepend=-1) == 0, lag)
        past.append(_context(np.roll(np.c_[moved, action], lag + 1, axis=0), rng) * linked[:, None])
    present = _context(np.c_[signals.levels(real.obs), action], rng)

    def classified(context: np.ndarray) -> TwoSample:
        features = {}
        for index, name in enumerate([*signals.names, "the reward", "the ends"]):
            own, others = errors[..., index, None], np.delete(errors, index, axis=2)[..., :_MOST_CONTEXT]
            features[name] = np.concatenate([own, np.abs(own), own**2, own * others, own * context], axis=2)
        return _classify(features)

    width = moved.shape[1]
    ours = energy_score(draws[..., :width] / unit[:width], moved / unit[:width]).mean()
    still = np.linalg.norm(moved / unit[:width], axis=1).mean()
    return StepTest(
        classified(np.hstack([present, *past])),
        classified(present),
        float(ours / still) if still else 0.0,
        model.memory is not None,
    )


def compare_paths(
    model: WorldModel, data: Transitions, policy: PolicyRunner | None, rng: np.random.Generator
) -> TwoSample | None:
    """Real paths against imagined ones from the same states, under `policy` or else the logged actions.

    None if paths are few, or if the logged actions answered to the state: replayed elsewhere, they would not.
    """
    first, last = (np.searchsorted(data.episode, data.episode, side) for side in ("left", "right"))
    rows, last = np.arange(len(data)), last - 1
    is_whole = (last - rows >= PATH_STEPS - 1) | data.terminated[last]
    is_whole &= rows - first + PATH_STEPS <= (data.time_limit or np.inf)
    starts = rows[is_whole & (rows % (PATH_STEPS // 2) == 0)]
    starts, signals = starts[:: len(starts) // _MOST_PATHS + 1], Signals(model, data.obs)
    if len(starts) < _LEAST_ROWS or (policy is None and _actions_react(data, signals)):
        return None
    logged = starts[:, None] + np.arange(PATH_STEPS)
    lasts = logged <= last[starts, None]
    logged = np.where(lasts, logged, rng.integers(len(data), size=logged.shape))  # actions for a path that outlives it

    def replay(turn: Turn) -> Batch:
        return batches.take(data.action, logged[turn.rows, turn.index])

    paths = np.zeros((2, *logged.shape, len(signals.names) + 2))
    step = batches.take((data.obs, data.next_obs, data.reward, data.terminated), logged[lasts])
    paths[0, lasts] = np.c_[signals.changes(*step[:2]), step[2], step[3]]
    rollout = Rollout.starting_at(model, recall(model, data, starts, rng), steps=PATH_STEPS)
    given = given_of(model, data.next_obs)
    act: Callable[[Turn], Batch] = following(policy, len(starts)) if policy else replay
    for turn, outcome in rollout.run(
        act,
        rng,
        None if given is None else given[np.minimum(starts[:, None] + np.arange(PATH_STEPS), last[starts, None])],
    ):
        paths[1, turn.rows, turn.index] = np.c_[
            signals.changes(turn.obs, outcome.next_obs), outcome.reward, outcome.terminated
        ]
    unit = np.maximum(paths[0].std(axis=(0, 1)), 1e-3 * np.abs(paths[0]).max(axis=(0, 1))).clip(1e-9)
    paths = paths / unit + _BLUR * rng.normal(size=paths.shape)
    wander = paths - paths.mean(axis=2, keepdims=True)
    persistence = (wander[:, :, 1:] * wander[:, :, :-1]).sum(axis=2) / np.square(wander).sum(axis=2)
    shapes = np.stack([paths[:, :, :5].sum(axis=2), paths.sum(axis=2), np.abs(paths).sum(axis=2), persistence], axis=2)
    ranks = stats.rankdata(shapes.reshape(-1, *shapes.shape[2:]), axis=0).reshape(shapes.shape) / len(starts) - 1
    features = np.concatenate([ranks, ranks**2], axis=2)
    return _classify({name: features[..., i] for i, name in enumerate([*signals.names, "the reward", "the ends"])})


def _actions_react(data: Transitions, signals: Signals) -> bool:
    rows = np.flatnonzero(np.diff(data.episode) == 0)[:20_000] + 1
    if len(rows) < _LEAST_ROWS:
        return True
    action, before = (batches.as_matrix(batches.take(data.action, each)) for each in (rows, rows - 1))
    probes = LinearBaseline(before), LinearBaseline(np.c_[before, signals.levels(batches.take(data.obs, rows))])
    left = np.array([[1 - probe.explained(column, rows > 0) for probe in probes] for column in action.T])
    return bool((left[:, 1] < (1 - _REACTIVE) * left[:, 0]).any())


def _context(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = (values - values.mean(axis=0)) / values.std(axis=0).clip(1e-12)
    if values.shape[1] > _MOST_CONTEXT:
        values = values @ rng.normal(size=(values.shape[1], _MOST_CONTEXT)) / np.sqrt(values.shape[1])
    return np.tanh(values)


def _classify(features: dict[str, np.ndarray]) -> TwoSample:
    """One discriminant for each column's features (2, n, k), real first, and one over their scores."""
    scores = {name: _held_out_scores(each) for name, each in features.items()}
    overall = _held_out_scores(np.stack(list(scores.values()), axis=2))
    return TwoSample(_auc(overall), {name: _auc(each) for name, each in scores.items()}, overall.shape[1])


def _held_out_scores(features: np.ndarray) -> np.ndarray:
    """Fisher's discriminant, fitted on the other folds. Folds are runs of rows, since neighbouring rows are alike."""
    features, scores = features - features.mean(axis=(0, 1)), np.empty(features.shape[:2])
    folds = np.array_split(np.arange(features.shape[1]), _FOLDS)
    parts = [features[:, fold].reshape(-1, features.shape[2]) for fold in folds]
    grams, gaps = [part.T @ part for part in parts], [(features[0, f] - features[1, f]).sum(axis=0) for f in folds]
    for fold, gram, gap in zip(folds, grams, gaps, strict=True):
        gram = sum(grams) - gram
        ridge = 0.03 * np.trace(gram) / len(gram) + 1e-12
        scores[:, fold] = features[:, fold] @ np.linalg.solve(gram + ridge * np.eye(len(gram)), sum(gaps) - gap)
    return scores


def _auc(scores: np.ndarray) -> float:
    count = scores.shape[1]
    return float((stats.rankdata(scores)[:count].mean() - (count + 1) / 2) / count)
