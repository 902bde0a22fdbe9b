"""From a log to an ensemble of state-space models. Their horizon, order, size and prior all follow from the data.

Each member starts from a linear model and grows: it tries a saturation, more hidden units or another state, and keeps
what helps on its own held-out fold. It is then fitted to all rows.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from worldmodels.memory import growth
from worldmodels.memory.prediction_error import PredictionError, minimise, prior, work_of
from worldmodels.memory.signals import Signals
from worldmodels.memory.simulate import simulate
from worldmodels.memory.subspace import Subspace, least_squares
from worldmodels.memory.windows import Windows, draw_windows
from worldmodels.nets.state_space import FAR, StateSpace

WORK = 4.5e11  # in `work_of`'s units: a count and not a clock, so that one seed gives one model
_FOLDS, _FEW_ROWS, _MEMBERS_OF_MANY_ROWS = 5, 5000, 4
_WARM_UP, _SHORTEST, _LONGEST, _MOST_HIDDEN_STATES = 64, 4, 512, 32
# In the log of the errors' size: what is worth a larger model, what surely is, and what marks a member that failed.
_GAIN, _LARGE_GAIN, _FAILED = 0.01, 0.15, 0.5
_PATIENCE, _PRECISION, _FROZEN = 8, 6.0, 1e30
_MOST_INTEGRATORS = 4  # outputs tried
_LEAST_EVIDENCE = 3000  # the fewer the rows, the stronger the least prior
_PRICE = 0.2  # of a weight for each row: of many tries, a large model wins a fold by luck
_DIVERGES = 10.0  # the price of a model that runs away
_STRESS = 1.5  # times the logged inputs, under which a model of a stable plant must stay stable
_RUNAWAY = 10.0  # times as far as the steadiest member
_REACTIVE = 0.1  # the share of the actions' variance that earlier surprises may explain


class Identified(NamedTuple):
    members: StateSpace
    judges: StateSpace  # member k never saw the errors of fold k, so it shows how new data will go
    fold: np.ndarray  # of each row
    integrates: np.ndarray  # the outputs whose level bears on nothing
    reacts: bool  # whether the logged actions answered the noise


class _Candidate(NamedTuple):
    loss: float
    model: StateSpace
    precision: float


class Identification:
    def __init__(
        self, signals: Signals, work: float, rng: np.random.Generator, report: Callable[[float], object]
    ) -> None:
        """`report` is told of each piece of work as a share of all."""
        self.signals, self.record, self.work, self.rng, self.report = signals, signals.record, work, rng, report
        self.floor, self.spent, self.horizon, rows = signals.floor, 0.0, _SHORTEST, len(signals.record)
        self.fold = np.arange(rows) * (_FOLDS * np.clip(rows // 2000, 2, 8)) // rows % _FOLDS
        self.integrates = np.zeros(len(self.floor), bool)
        self.is_stable = False
        self.size = int(np.clip(4 * rows, 2000, 8000))

    def run(self, earlier: StateSpace | None = None) -> Identified:
        """`earlier` is an ensemble for the same signals, to go on from."""
        starts = self._linear_models() if earlier is None else [earlier.member(0)]
        if not (reacts := self._actions_react(starts[0])):
            self._choose_horizon(starts[0])
        starts = [self._fitted(model, self._problem(), 1.0, 15)[0] for model in starts]
        is_small, common = len(self.record) < _FEW_ROWS, self._problem(size=2 * self.size)
        self.is_stable = self._reach(starts[0], 4 * _LONGEST) < FAR / 10
        starts = self._find_integrators(starts, common)
        judges: list[StateSpace] = []
        members, count = [], 2 * _FOLDS if is_small else _MEMBERS_OF_MANY_ROWS
        for fold in range(count):
            own = starts if earlier is None else [earlier.member(fold % earlier.members)]
            # With many rows, another fold's model has learned the plant and not its noise, and saves much work.
            own = own if is_small or not judges else [*own[:1], judges[-1]]
            _, judge, precision = self._grown(
                own, fold % _FOLDS, common, self.spent + 0.85 * (self.work - self.spent) / (count - fold)
            )
            judges.append(judge)
            members.append(
                self._fitted(judge, self._problem(size=self.size * (2 if is_small else 6)), precision, 12)[0]
            )
        kept = self._sound(members, self.horizon if reacts else min(8 * self.horizon, self.record.usual_length))
        size = max(model.states for model in members), max(model.hidden.shape[2] for model in members)
        ensembles = (
            StateSpace.ensemble([growth.padded(model, *size) for model in each]) for each in (kept, judges[:_FOLDS])
        )
        return Identified(next(ensembles), next(ensembles), self.fold, self.integrates, reacts)

    def _sound(self, members: list[StateSpace], horizon: int) -> list[StateSpace]:
        """Those that neither run away nor fit badly, on far longer runs than they were trained on."""
        problem = self._problem(horizon=horizon, size=2 * self.size)
        losses = np.array([problem.losses_of(model)[0] for model in members]) / len(self.floor)
        reach = np.array([self._reach(model, 4 * _LONGEST) for model in members])
        losses[reach > _RUNAWAY * max(reach.min(), 1)] = np.inf
        # On a short log the best fit is mostly the most overfitted, and is no standard for the others.
        standard = np.median(losses[np.isfinite(losses)]) if len(self.record) < _FEW_ROWS else losses.min()
        return list(itertools.compress(members, losses <= standard + _FAILED))

    def _reach(self, model: StateSpace, steps: int, *, free: bool = True) -> float:
        """How far its states get on long runs through logged pieces, in a new order, and driven harder if free."""
        firsts = self.rng.integers(len(self.record), size=(steps // 64, 1, 16))
        age = np.arange(steps)[:, None].repeat(16, 1)
        rows = (firsts + np.arange(64)[:, None]).reshape(age.shape) % len(self.record)
        record = replace(self.record, inputs=self.record.inputs * (_STRESS if free else 1))
        run = simulate(model, record, Windows(rows, age, age * free))
        return float(np.abs(run.next_states).max())

    def _linear_models(self) -> list[StateSpace]:
        """Those of the order past which little is gained, and of that past which nothing is."""
        subspaces = [Subspace(self.record, self.signals.observed, self.signals.limits, lags) for lags in (32, 8)]
        problem, outputs = self._problem(size=min(self.size, 5000)), len(self.floor)
        chance = max(_GAIN, 4 * (self.record.inputs.shape[1] + 4) / len(self.record))
        found: list[tuple[StateSpace, float]] = []
        for states in range(outputs, outputs + _MOST_HIDDEN_STATES + 1):
            read_off = [each.model(states) for each in subspaces if states <= each.most_states]
            scored = sorted(((problem.losses_of(model)[0], model) for model in read_off), key=lambda each: each[0])[:1]
            starts = [model for _, model in scored]
            if found and not (scored and scored[0][0] < found[-1][1] + 5 * _GAIN):
                starts.append(growth.with_state(found[-1][0], self.rng))
            iterations = 10 if self.spent < self.work / 4 else 0
            found.append(
                min((self._fitted(model, problem, 0.0, iterations) for model in starts), key=lambda each: each[1])
            )
            if len(found) > 4 and found[-4][1] - found[-1][1] < 3 * chance:
                break
        losses, added = np.array([loss for _, loss in found]), np.arange(len(found))
        orders = {max(1, int((losses + price * added).argmin())) for price in (chance, _LARGE_GAIN)}
        return [found[order][0] for order in sorted(orders)]

    def _choose_horizon(self, model: StateSpace) -> None:
        """Free runs last until their error stops growing, or until nothing is left to predict."""
        longest = min(_LONGEST, self.record.usual_length // 2, len(self.record) // 8)
        while self.horizon < longest:
            longer = min(4 * self.horizon, longest)
            problem = self._problem(horizon=longer)
            model = self._fitted(model, problem, 1.0, 10)[0]
            errors, free = np.abs(simulate(model, self.record, problem.windows).errors), problem.windows.free
            if free.max() <= longer // 2:
                return
            early, late = (
                errors[(free > end // 2) & (free <= end)].mean(axis=0) for end in (max(1, longer // 4), longer)
            )
            if (late > 0.7).all() and (early > 0.5).all():
                return
            self.horizon = longer
            if (late < 1.2 * early).all():
                return

    def _actions_react(self, model: StateSpace) -> bool:
        """Whether a controller answered the noise. Its later actions then betray that noise to a long free run, which
        would learn the controller backwards in place of the plant."""
        windows = self._problem().windows
        run = simulate(model, self.record, windows)
        usable = (windows.free == 0) & (self.record.ahead[windows.row] > _SHORTEST)
        usable &= windows.age > 1
        rows, known = windows.row[usable], run.features[usable]
        if not self.signals.of_action.any() or len(rows) < 10 * known.shape[1]:
            return False
        later = self.record.inputs[rows[:, None] + np.arange(1, _SHORTEST + 1)][..., self.signals.of_action].reshape(
            len(rows), -1
        )
        without, given = (
            (later - x @ least_squares(x, later, 1e-9)).var(axis=0) for x in (known, np.c_[known, run.errors[usable]])
        )
        return bool(
            ((without - given) / later.var(axis=0).clip(1e-12)).reshape(_SHORTEST, -1).sum(axis=0).max() > _REACTIVE
        )

    def _find_integrators(self, starts: list[StateSpace], common: PredictionError) -> list[StateSpace]:
        """An output integrates if a model that is blind to its level does about as well on held-out rows.

        Such a model is then right at levels that the log never reached, where any other would be a guess.
        """
        model, judging = starts[0], replace(common, held_out=self.fold == 0)
        poles = np.linalg.eigvals(np.eye(model.states) + model.output[0, : model.states])
        if self.horizon == _SHORTEST or np.abs(poles - 1).min() > 0.5 / self.horizon:
            return starts
        features = simulate(model, self.record, common.windows).features
        for _ in range(2):
            model = growth.more_units(model, features.reshape(-1, features.shape[2]), self.rng)
        problem = self._problem(0)
        model = self._fitted(model, problem, _PRECISION, 30)[0]
        for output in range(min(len(self.signals.outputs.amounts), _MOST_INTEGRATORS)):
            self.integrates[output] = True
            blind = self._fitted(model, problem, _PRECISION, 20)[0]
            self.integrates[output] = judging.losses_of(blind)[1] < judging.losses_of(model)[1] + _LARGE_GAIN
            model = blind if self.integrates[output] else model
        return [model]

    def _grown(self, starts: list[StateSpace], fold: int, common: PredictionError, until: float) -> _Candidate:
        judging = replace(common, held_out=self.fold == fold)

        def tried(model: StateSpace, precision: float, iterations: int = 30) -> _Candidate:
            model = self._fitted(model, self._problem(fold), precision, iterations)[0]
            price = _PRICE * len(model.weights) / len(self.record)
            price += _DIVERGES * any(
                self._reach(model, _LONGEST, free=free) > FAR / 10 for free in {False, self.is_stable}
            )
            return _Candidate(judging.losses_of(model)[1] + price, model, precision)

        def changed(model: StateSpace, *moves: growth.Move) -> StateSpace:
            for move in moves:
                features = simulate(model, self.record, common.windows).features
                model = move(model, features.reshape(-1, features.shape[2]), self.rng)
            return model

        pool = [tried(model, _PRECISION, 8) for model in starts]
        if not pool[0].model.hidden.size:
            pool.append(tried(changed(pool[0].model, growth.more_units, growth.more_units), _PRECISION))
        best, failures = min(pool, key=lambda each: each.loss), 0
        for moves in itertools.cycle(growth.MOVES):
            if self.spent >= until or failures == _PATIENCE:
                break
            trial = tried(
                changed(best.model, *moves),
                max(best.precision * self.rng.choice([0.25, 1, 4]), _LEAST_EVIDENCE / len(self.record)),
            )
            best, failures = (trial, 0) if trial.loss < best.loss - _GAIN else (best, failures + 1)
        return best

    def _problem(
        self, fold: int | None = None, *, horizon: int | None = None, size: int | None = None
    ) -> PredictionError:
        horizon = horizon or self.horizon
        windows = draw_windows(self.record, max(size or self.size, 16 * horizon), _WARM_UP, horizon, self.rng)
        return PredictionError(self.record, windows, self.fold == fold, self.floor)

    def _fitted(
        self, model: StateSpace, problem: PredictionError, precision: float, iterations: int
    ) -> tuple[StateSpace, float]:
        """A model that is too large to refine is left as it is, and the network that follows does its work."""
        each = work_of(model, problem)
        iterations = min(iterations, int(self.work / 12 / each)) if self.spent < 1.2 * self.work else 0
        precisions = prior(model, problem) * precision / min(len(self.record), self.size)
        idle = growth.level_weights(model, self.integrates)
        model, precisions[idle] = model.with_weights(model.weights * ~idle), _FROZEN
        model, loss, taken = minimise(model, problem, precisions, iterations)
        self.spent += (work := (taken + 1) * each if taken else 0.0)
        self.report(work / self.work)
        return model, loss
