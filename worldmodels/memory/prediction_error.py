"""Fitting a state-space model to its errors over many steps, by Levenberg-Marquardt.

A second-order method pays here: the models are small, and a plant that is sampled fast, or that integrates, gives a
loss whose curvature differs by many orders of magnitude from one direction to another.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldmodels.memory.simulate import Run, jacobians, simulate
from worldmodels.memory.windows import Record, Windows
from worldmodels.nets.state_space import SETTLED, StateSpace

_TRIES, _LEAST_GAIN = 8, 2e-4
_WEAK, _UNUSED = 0.01, 0.03


@dataclass(frozen=True, eq=False)
class PredictionError:
    """The mean log of the errors' size, for each output and each octave of horizon, so that all count alike."""

    record: Record
    windows: Windows
    held_out: np.ndarray  # rows of the record whose errors only judge the fit
    floor: np.ndarray  # [outputs]: a variance below which nothing is gained

    def losses(self, run: Run) -> tuple[float, float]:
        """In training, and held out."""
        trained, held = (self._loss(run, rows) for rows in (~self._held, self._held))
        return trained, held if self._held.any() else trained

    def losses_of(self, model: StateSpace) -> tuple[float, float]:
        return self.losses(simulate(model, self.record, self.windows))

    def normal_equations(self, model: StateSpace, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """The Gauss-Newton curvature of the training loss, and its direction of descent."""
        variances, _ = self._variances(run, ~self._held)
        scale = ~self._held[..., None] / np.sqrt(variances[self._group] * (~self._held).sum())
        curvature, descent = 0.0, 0.0
        for block, jacobian in jacobians(model, self.record, self.windows, run):
            jacobian *= scale[block][..., None]
            rows = jacobian.reshape(-1, jacobian.shape[-1])
            curvature, descent = curvature + rows.T @ rows, descent + (run.errors[block] * scale[block]).ravel() @ rows
        return np.asarray(curvature), np.asarray(descent)

    def _loss(self, run: Run, rows: np.ndarray) -> float:
        variances, counts = self._variances(run, rows)
        return float(counts @ np.log(variances).sum(axis=1) / 2 / max(1, counts.sum()))

    def _variances(self, run: Run, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        group, groups = self._group[rows], self._group.max() + 1
        counts, squares = np.bincount(group, minlength=groups), np.square(run.errors[rows])
        sums = np.stack([np.bincount(group, column, groups) for column in squares.T], axis=1)
        return sums / counts.clip(1)[:, None] + self.floor, counts

    @cached_property
    def _group(self) -> np.ndarray:
        """A filter that has yet to settle errs more, so its steps are grouped by age."""
        _, age, free = self.windows
        settled = SETTLED.bit_length()
        group: np.ndarray = np.where(free > 0, settled + np.frexp(free)[1], np.frexp(age)[1].clip(max=settled))
        return group

    @cached_property
    def _held(self) -> np.ndarray:
        held: np.ndarray = self.held_out[self.windows.row]
        return held


def prior(model: StateSpace, problem: PredictionError) -> np.ndarray:
    """The precision of each weight, up to a factor.

    A hidden unit is expected to move a state about as far as the state moves in a step. A feature that the units
    hardly use is pressed harder, as in a group lasso, so that a plant that integrates ends up the same at any level.
    """
    run, width, innovations = simulate(model, problem.record, problem.windows), model.hidden.shape[1], 2 * model.outputs
    pace = (run.next_states - run.features[..., : model.states]).std(axis=(0, 1)).clip(1e-6)
    output = np.full_like(model.output, _WEAK)
    output[0, : width - innovations], output[0, width:] = _WEAK / pace**2, 1 / pace**2
    use = np.sqrt(np.square(model.hidden).sum(axis=2, keepdims=True) / max(1, model.hidden.shape[2]))
    hidden = np.ones_like(model.hidden) / use.clip(_UNUSED)
    return StateSpace(np.full_like(model.initial, _WEAK), hidden, output, 0 * model.limits, model.observed).weights


def work_of(model: StateSpace, problem: PredictionError) -> float:
    """What an iteration costs: the curvature, the sensitivities, and the calls of each step."""
    weights, (steps, lanes) = len(model.weights), problem.windows.row.shape
    size = model.states + model.hidden.shape[2]
    return float(
        steps * (lanes * (weights * (model.outputs * weights / 8 + model.states * size / 3 + 10) + 2500) + 3e5)
    )


def minimise(
    model: StateSpace, problem: PredictionError, precision: np.ndarray, iterations: int
) -> tuple[StateSpace, float, int]:
    """The model that did best on the held-out rows, its loss there, and the iterations taken."""

    def attempt(candidate: StateSpace) -> tuple[Run, float, float]:
        run = simulate(candidate, problem.record, problem.windows)
        trained, held_out = problem.losses(run)
        return run, trained + float((precision * candidate.weights**2).sum()) / 2, held_out

    run, loss, best_score = attempt(model)
    best, damping, history = model, 1e-3, [loss]
    for _ in range(iterations):
        with np.errstate(over="ignore", invalid="ignore"):  # an unstable model's derivatives have no bound
            curvature, descent = problem.normal_equations(model, run)
        curvature[np.diag_indices_from(curvature)] += precision
        descent, unit = descent - precision * model.weights, np.sqrt(curvature.diagonal().clip(1e-12))
        if not np.isfinite(curvature).all():
            break
        curvature /= unit * unit[:, None]
        for _ in range(_TRIES):
            change = np.linalg.solve(curvature + damping * np.eye(len(unit)), descent / unit) / unit
            candidate = model.with_weights(model.weights + change)
            new_run, new_loss, score = attempt(candidate)
            if new_loss < loss:
                model, run, loss, damping = candidate, new_run, new_loss, max(damping / 3, 1e-10)
                break
            damping *= 5
        else:
            break
        if score <= best_score:
            best, best_score = model, score
        history.append(loss)
        if len(history) > 5 and history[-6] - loss < 5 * _LEAST_GAIN:
            break
    return best, best_score, len(history) - 1
