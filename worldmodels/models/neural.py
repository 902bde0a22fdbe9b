"""Sampling from a fitted neural family."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import seeded_globals
from worldmodels.encoding.encoding import Encoding, Signature
from worldmodels.models.choosers import Branches
from worldmodels.models.exported import ExportedStep, can_export
from worldmodels.models.generator import Generator
from worldmodels.models.objectives import log_likelihood
from worldmodels.models.outcome import Outcome
from worldmodels.models.paper import PaperGenerator, Pixels
from worldmodels.models.remembered import tabulate
from worldmodels.models.step import Step
from worldmodels.models.tabular import Tabular
from worldmodels.models.training import one_thread
from worldmodels.storage.container import record

_CELLS_A_PASS = 1 << 16  # bounds the memory of one pass through a network
_GRIDS_OF_AN_ENV = 256


@record
@dataclass(frozen=True, kw_only=True)
class Architecture:
    width: int
    depth: int
    components: int
    members: int
    pixels: Pixels | None = None  # set for the paper's networks, which work on raw pixels

    def __post_init__(self) -> None:
        for name, most in {"width": 2048, "depth": 16, "components": 64, "members": 32}.items():
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must lie between 1 and {most}, got {getattr(self, name)}.")


class Networks(nn.Module):
    """The generators of the next observation, and the head that all families share for termination and reward."""

    def __init__(self, encoding: Encoding, architecture: Architecture) -> None:
        super().__init__()
        sizes = {"width": architecture.width, "depth": architecture.depth, "components": architecture.components}
        self.members: Any = nn.ModuleList(
            PaperGenerator(architecture.pixels) if architecture.pixels else Generator(encoding.signature, **sizes)
            for _ in range(architecture.members)
        )
        payoff = encoding.payoff_signature
        self.head = Generator(payoff, width=32 if _is_simple(payoff) else 64, depth=2, components=3)


def _is_simple(payoff: Signature) -> bool:
    """Few inputs and a few exact answers need only a narrow head, which makes every step quicker."""
    few_inputs = not payoff.cells and max(payoff.numbers, sum(payoff.vocabularies)) <= 32
    return few_inputs and not len(payoff.changes.free)


@record
@dataclass(frozen=True, eq=False)
class Neural:
    family: str
    encoding: Encoding
    architecture: Architecture
    weights: dict[str, np.ndarray]
    situations: tuple[Batch, Batch] | None  # the data's distinct observations and actions, if they are few

    def __post_init__(self) -> None:
        self.networks  # noqa: B018 (weights that do not fit are reported on loading, not at the first step)

    @cached_property
    def networks(self) -> Networks:
        with seeded_globals(0):
            networks = Networks(self.encoding, self.architecture)
        networks.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        return networks.requires_grad_(False)

    @property
    def has_likelihood(self) -> bool:
        return self.family == "density" and self.encoding.layout.lossless

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        if self._table is None:
            return self._sample_networks(obs, action, rng)
        outcome = self._table.sample(obs, action, rng)
        if np.count_nonzero(outcome.known) < len(outcome.known):
            rest = ~outcome.known
            batches.put(tuple(outcome), rest, tuple(self._sample_networks(*batches.take((obs, action), rest), rng)))
        return outcome

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        if self.architecture.pixels is None and self.family != "deterministic":
            return self.sample(obs, action, rng).next_obs  # a branch is a whole outcome already
        with one_thread():
            if self.architecture.pixels:
                return self.networks.members[0].draw(obs, action, rng, noisy=self.family != "deterministic")
            first, inverse = batches.distinct((obs, action))
            return batches.take(self._mean(*batches.take((obs, action), first), rng), inverse)

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        encoding, parts = self.encoding, []
        with one_thread():
            for start in range(0, batches.size(obs), self._rows_a_pass):
                rows = slice(start, start + self._rows_a_pass)
                now, inputs, condition = self.encoding.read(*batches.take((obs, action), rows))
                choices, possible = encoding.choices(now, inputs, encoding.layout.read(batches.take(next_obs, rows)))
                each = torch.stack([log_likelihood(member, condition, choices) for member in self.networks.members])
                free = encoding.changes.masked(torch.ones_like(choices.reals), choices.picks).double()
                units = free @ torch.tensor(encoding.changes.scale).log()
                parts.append((each.logsumexp(dim=0) - math.log(len(each)) - units).masked_fill(~possible, -math.inf))
        return torch.cat(parts).numpy()

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields: what was derived from them is derived again, and a runtime session cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _rows_a_pass(self) -> int:
        moves = self.encoding.moves
        busy_cells = self.encoding.signature.cells * (1 + len(moves) // 64) if moves and not moves.single else 1
        return _CELLS_A_PASS // (max(16, busy_cells) if self.encoding.layout.lossless else 256) or 1

    @cached_property
    def _steps(self) -> list[Step]:
        noisy = self.family != "deterministic"
        return [Step(self.encoding, member, self.networks.head, noisy=noisy) for member in self.networks.members]

    @cached_property
    def _table(self) -> Tabular | None:
        with one_thread():
            return None if self.situations is None else tabulate(self._steps, self.situations)

    @cached_property
    def _exported(self) -> list[ExportedStep] | None:
        if self.architecture.pixels or not can_export(self.encoding):
            return None
        with one_thread():
            return [ExportedStep(step) for step in self._steps]

    def _sample_networks(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        # A large batch of grids comes from a planner or a score, and repeats its rows, which torch reads once each.
        exported = None if self.encoding.moves and batches.size(action) > _GRIDS_OF_AN_ENV else self._exported
        if exported is not None and len(exported) == 1:
            return exported[0].sample(obs, action, rng)
        first, row_of_draw = batches.distinct((obs, action))
        members = self.architecture.members
        # Draws of one row mostly share their nodes, except on a busy grid, where each soon has its own.
        moves = self.encoding.moves
        load = np.arange(len(row_of_draw)) if moves and not moves.single else row_of_draw
        groups = load // self._rows_a_pass * members + rng.integers(members, size=len(row_of_draw))
        order = np.argsort(groups, kind="stable")
        parts = []
        with one_thread():
            for draws in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
                member = groups[draws[0]] % members
                if exported is not None:
                    outcome = exported[member].sample(*batches.take((obs, action), draws), rng)
                else:
                    rows, inverse = np.unique(row_of_draw[draws], return_inverse=True)
                    outcome = self._steps[member].sample(*batches.take((obs, action), first[rows]), inverse, rng)
                parts.append(tuple(outcome))
        return outcome if len(parts) == 1 else Outcome(*batches.take(batches.concatenate(parts), np.argsort(order)))

    def _mean(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """The odds-weighted blur that squared error trains."""
        generator = self.networks.members[0]
        _, inputs, condition = self.encoding.read(obs, action)
        context = generator.read(condition)
        branches = Branches(len(inputs), 32, torch.Generator().manual_seed(int(rng.integers(1 << 62))))
        path, mixture = generator.walk(context, branches)
        rows = torch.arange(len(inputs))[path.rows]
        reals = torch.empty(len(rows), 0) if mixture is None else mixture.gaussians()[0][:, 0]
        choices = generator.choices_of(context, path, reals)
        cells, columns = self.encoding.outcome(condition.cells[rows], inputs[rows], choices)
        outcomes = self.encoding.layout.write(columns.numpy(), cells.numpy(), obs, rows.numpy())
        odds = (branches.weights / branches.weights.sum(dim=1, keepdim=True)).numpy()
        return batches.map_leaves(
            lambda leaf: np.einsum("bk,bk...->b...", odds, leaf.reshape(*odds.shape, *leaf.shape[1:])), outcomes
        )
