"""The one training loop."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import optree
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm.auto import tqdm

from worldmodels.training.examples import Examples, to_device
from worldmodels.training.job import Job, TrainerState
from worldmodels.training.optimiser import Optimiser
from worldmodels.training.schedule import Budget, Schedule
from worldmodels.training.selection import Selection
from worldmodels.training.torch_state import without_denormals

_AVERAGED_SHARE = 0.05  # weights are averaged over about this last part of the run so far


class Objective(Protocol):
    @property
    def optimisers(self) -> Sequence[Optimiser]:
        """That of the network being trained, then those of its helpers, such as a critic."""

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        """Improve the network on a batch whose weights sum to 1. `progress` runs from 0 to 1."""

    def score(self, network: Any, rows: Any) -> Tensor:
        """A loss for each row, by which weights are compared."""


def train(name: str, objective: Objective, examples: Examples, budget: Budget, rng: torch.Generator, job: Job) -> None:
    """Leave the objective's network holding its best averaged weights, also after Ctrl-C or divergence.

    `rng` must be the generator that the objective draws from, so that a resumed run is the same run.
    """
    if job.interrupt:
        return
    name = job.section + name
    device = next(objective.optimisers[0].network.parameters()).device
    run = _Run(objective, examples, budget, rng, device)
    if name in job.states:
        run.resume(job.states[name])
    elif name in job.inherited:
        run.inherit(job.inherited[name])
    schedule, batches = run.schedule, examples.batches(budget.batch_size, rng)
    bar = tqdm(desc=name, initial=schedule.step, total=schedule.end, unit="step", disable=not job.progress, leave=False)
    try:
        with bar, without_denormals():
            while not schedule.finished:
                run.step(*to_device(next(batches), device))
                bar.total = schedule.end
                bar.update()
                if job.save_is_due:
                    job.states[name] = run.state()
                    job.save()
    except FloatingPointError:
        _report_divergence(schedule.step, has_weights=bool(run.selection.losses))
        schedule.end = schedule.step
    except KeyboardInterrupt as interrupt:
        job.interrupt = interrupt
    job.states[name] = run.state()
    if job.interrupt:
        job.save()
        with contextlib.suppress(FloatingPointError):
            run.selection.consider(run.average, objective.score)
    run.network.load_state_dict(run.selection.kept)


class _Run:
    def __init__(
        self, objective: Objective, examples: Examples, budget: Budget, rng: torch.Generator, device: torch.device
    ) -> None:
        self.objective, self.rng, self.network = objective, rng, objective.optimisers[0].network
        shared = {id(buffer): buffer for buffer in self.network.buffers()}
        self.average = copy.deepcopy(self.network, shared).requires_grad_(False)
        self.pairs = list(self.average.parameters()), list(self.network.parameters())
        self.schedule = Schedule(budget.least, budget.most, plateau=budget.most, end=budget.most)
        self.selection = Selection(self.network, examples, budget.batch_size, rng, device)

    def step(self, rows: Any, weight: Tensor) -> None:
        schedule = self.schedule
        self.objective.step(rows, weight, schedule.progress)
        schedule.step += 1
        get_ema_multi_avg_fn(max(0.0, 1 - 1 / (_AVERAGED_SHARE * schedule.step)))(*self.pairs, None)
        if schedule.check_is_due:
            schedule.note_check(self.selection.consider(self.average, self.objective.score))

    def state(self) -> TrainerState:
        tensors: Any = {"kept": self.selection.kept}
        for index, optimiser in enumerate(self.objective.optimisers):
            tensors[f"moments{index}"] = optimiser.moments()
            if index or not self.schedule.finished:
                tensors[f"weights{index}"] = dict(optimiser.network.state_dict())
        if not self.schedule.finished:
            tensors |= {"average": dict(self.average.state_dict()), "losses": self.selection.losses}
            tensors["rng"] = {"state": self.rng.get_state()}
        arrays: Any = optree.tree_map(lambda tensor: tensor.cpu().numpy().copy(), tensors)
        return TrainerState(None if self.schedule.finished else dataclasses.asdict(self.schedule), arrays)

    def resume(self, state: TrainerState) -> None:
        """Go on exactly where a run on the same examples stopped."""
        tensors = self._load_optimisers(state)
        self.selection.kept = tensors["kept"]
        if state.schedule is None:
            self.schedule.end = 0
        else:
            self.schedule, self.selection.losses = Schedule(**state.schedule), tensors["losses"]
            self.average.load_state_dict(tensors["average"])
            self.rng.set_state(tensors["rng"]["state"])

    def inherit(self, state: TrainerState) -> None:
        """Go on from a run on other examples: its scores no longer hold, and only an unfinished plan is kept."""
        self._load_optimisers(state)
        if state.schedule is not None and state.schedule["most"] == self.schedule.most:
            self.schedule = Schedule(**state.schedule)

    def _load_optimisers(self, state: TrainerState) -> Any:
        arrays: Any = state.arrays
        tensors: Any = optree.tree_map(torch.tensor, arrays)
        for index, optimiser in enumerate(self.objective.optimisers):
            shapes = {name: tensor.shape for name, tensor in optimiser.network.state_dict().items()}
            weights = tensors.get(f"weights{index}", {})
            fitting = {name: tensor for name, tensor in weights.items() if tensor.shape == shapes.get(name)}
            optimiser.network.load_state_dict(fitting, strict=False)
            optimiser.load_moments(tensors[f"moments{index}"])
        return tensors


def _report_divergence(step: int, *, has_weights: bool) -> None:
    cause = f"Training diverged by step {step:,}"
    if not has_weights:
        raise FloatingPointError(f"{cause}, before its first checkpoint. Pass a lower learning_rate.") from None
    warnings.warn(f"{cause}; keeping its best held-out checkpoint. A lower learning_rate may do better.", stacklevel=2)
