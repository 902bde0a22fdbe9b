"""The dynamics of a fitted neural family."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from worldmodels.codecs.transition import TransitionCodec
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.compiled_step import CompiledStep
from worldmodels.model.counts import Counts
from worldmodels.model.dynamics import Listing, Outcome
from worldmodels.model.enumerated import list_outcomes, tabulate_outcomes
from worldmodels.model.pixel_step import PixelStep
from worldmodels.model.posterior import Posterior
from worldmodels.model.step import NetworkStep
from worldmodels.model.step_cost import TABLE_COST, StepCost, network_cost
from worldmodels.model.support import Support
from worldmodels.nets.config import GeneratorConfig
from worldmodels.nets.generator import Generator
from worldmodels.nets.paper import PaperConfig, PaperGenerator
from worldmodels.nets.weights import load_weights, weights_of
from worldmodels.storage.manifest import stored
from worldmodels.training.job import TrainerState
from worldmodels.training.torch_state import standard_torch

_CELLS_A_PASS = 1 << 16  # bounds the memory of one pass through a network
_GRIDS_OF_AN_ENV = 256
_LISTED_ROWS, _LEAST_LISTED = 256, 1e-5  # rows at a time, and the probability of an outcome


@stored("architecture")
@dataclass(frozen=True, kw_only=True)
class Architecture:
    generator: GeneratorConfig | PaperConfig
    payoff: GeneratorConfig
    members: int

    def __post_init__(self) -> None:
        if not 1 <= self.members <= 32:
            raise ValueError(f"members must lie between 1 and 32, got {self.members}.")


class Networks(nn.Module):
    """The generators of the next observation, and the one that all families share for termination and reward."""

    def __init__(self, codec: TransitionCodec, architecture: Architecture, rng: torch.Generator) -> None:
        super().__init__()
        config = architecture.generator
        self.members: Any = nn.ModuleList(
            PaperGenerator(config, rng) if isinstance(config, PaperConfig) else Generator(codec.signature, config, rng)
            for _ in range(architecture.members)
        )
        self.payoff = Generator(codec.payoff_signature, architecture.payoff, rng)


@stored("networks")
@dataclass(frozen=True, kw_only=True, eq=False)
class NeuralDynamics:
    family: str
    stochastic: bool  # otherwise a step takes the likeliest choices, and the mean of real values
    has_likelihood: bool
    action_space: gym.Space
    codec: TransitionCodec
    support: Support
    architecture: Architecture
    weights: dict[str, np.ndarray]
    posteriors: list[Posterior | None]  # one for each member
    few_states: tuple[Batch, Batch] | None  # the data's distinct observations and actions, if they are few
    trainers: dict[str, TrainerState]  # what `init=` goes on from
    redraws: int = 4

    def __post_init__(self) -> None:
        self.networks  # noqa: B018 (weights that do not fit are reported on loading, not at the first step)

    @cached_property
    def networks(self) -> Networks:
        with standard_torch():
            networks = Networks(self.codec, self.architecture, torch.Generator())
            return load_weights(networks, self.weights).requires_grad_(False)

    @cached_property
    def steps(self) -> list[NetworkStep]:
        members = zip(self.networks.members, self.posteriors, strict=True)
        parts = [(self.codec, self.support, member, posterior, self.networks.payoff) for member, posterior in members]
        if self._draws_pixels:
            return [PixelStep(*part, self.stochastic, self.redraws, self.action_space) for part in parts]
        return [NetworkStep(*part, self.stochastic, self.redraws) for part in parts]

    @cached_property
    def table(self) -> Counts | None:
        with standard_torch():
            return None if self.few_states is None else tabulate_outcomes(self.steps, *self.few_states)

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        if self.table is None:
            return self._sample_networks(obs, action, rng)
        outcome = self.table.sample(obs, action, rng)
        if np.count_nonzero(outcome.known) < len(outcome.known):
            rest = ~outcome.known
            batches.put(outcome, rest, self._sample_networks(*batches.take((obs, action), rest), rng))
        return outcome

    def outcomes(self) -> Counts | None:
        return self.table

    def listed(self, obs: Batch, action: Batch) -> Iterator[Listing]:
        """A real reward is listed as its mean, which a logarithmic scale would not give."""
        rest, payoffs = np.arange(batches.size(obs)), self.codec.payoffs
        for listing in self.table.listed(obs, action) if self.table else ():
            rest = np.setdiff1d(rest, listing.row)
            yield listing
        if self._draws_pixels or self.codec.columns.real_columns or payoffs.options(1).knee.any():
            return
        for start in range(0, len(rest), _LISTED_ROWS):
            rows = rest[start : start + _LISTED_ROWS]
            with standard_torch():
                found = list_outcomes(self.steps, *batches.take((obs, action), rows), _LEAST_LISTED)
            if found is not None and len(found.row):
                yield found._replace(row=rows[found.row])

    @cached_property
    def step_cost(self) -> StepCost:
        if self.table is not None:
            return TABLE_COST
        generators = [self.networks.payoff] + [self.networks.members[0]] * (not self._draws_pixels)
        cost = network_cost(generators, sites=self.support.most_sites(self.codec) or 0, compiled=bool(self._compiled))
        return cost._replace(call=cost.call * self.architecture.members)

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        if self.stochastic and not self._draws_pixels:
            return self.sample(obs, action, rng).next_obs  # a branch is a whole outcome already
        with standard_torch():
            return self.steps[0].raw(obs, action, rng)

    @standard_torch()
    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        codec, parts = self.codec, []
        for start in range(0, batches.size(obs), self._rows_a_pass):
            rows = slice(start, start + self._rows_a_pass)
            _, inputs, condition = codec.read(*batches.take((obs, action), rows))
            after = codec.layout.parse(batches.take(next_obs, rows))
            choices, possible = codec.encode(condition, inputs, after)
            each = torch.stack([member.log_prob(condition, choices) for member in self.networks.members]).double()
            log_prob = (
                each.logsumexp(dim=0)
                - math.log(len(each))
                + codec.columns.log_jacobian(choices.picks, torch.from_numpy(after.columns))
            )
            parts.append(log_prob.masked_fill(~possible, -math.inf))
        return torch.cat(parts).numpy()

    @standard_torch()
    def novelty(self, obs: Batch, action: Batch) -> np.ndarray:
        if (posterior := self.posteriors[0]) is None:
            return np.zeros(batches.size(obs))
        leverage = posterior.leverage(self.networks.members[0], self.codec.read(obs, action)[2])
        return (leverage / posterior.unusual).numpy()

    @standard_torch()
    def resampled(self, rng: np.random.Generator) -> NeuralDynamics:
        index = int(rng.integers(self.architecture.members))
        member, posterior = self.networks.members[index], self.posteriors[index]
        drawn = nn.ModuleList([member if posterior is None else posterior.draw(member, rng)])
        weights = weights_of(nn.ModuleDict({"members": drawn, "payoff": self.networks.payoff}))
        return replace(
            self, architecture=replace(self.architecture, members=1), weights=weights, posteriors=[posterior]
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields: what was derived from them is derived again, and a runtime session cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def _draws_pixels(self) -> bool:
        return isinstance(self.architecture.generator, PaperConfig)

    @cached_property
    def _is_busy_grid(self) -> bool:
        return self.codec.moves is not None and not self.codec.moves.single

    @cached_property
    def _rows_a_pass(self) -> int:
        cells, grid = self.codec.signature.cells, self.codec.signature.grid
        busy_cells = cells * (1 + grid.moves // 64) if grid and not grid.single else 1
        return _CELLS_A_PASS // (max(16, busy_cells) if self.codec.layout.lossless else 256) or 1

    @cached_property
    def _compiled(self) -> list[CompiledStep]:
        with standard_torch():
            return [] if self._draws_pixels or self._is_busy_grid else list(map(CompiledStep, self.steps))

    def _sample_networks(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        if self.architecture.members == 1:
            return self._sample_member(0, obs, action, rng)
        members = rng.integers(self.architecture.members, size=batches.size(action))
        return _in_groups(
            members, lambda member, rows: self._sample_member(member, *batches.take((obs, action), rows), rng)
        )

    def _sample_member(self, member: int, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        # A large batch of grids comes from a planner or a score, and repeats its rows, which torch reads once each.
        suits_runtime = self._compiled and (self.codec.moves is None or batches.size(action) <= _GRIDS_OF_AN_ENV)
        if suits_runtime and (outcome := self._compiled[member].sample(obs, action, rng)):
            return outcome
        first, row_of_draw = batches.distinct((obs, action))

        def sample_pass(_: int, draws: np.ndarray) -> Outcome:
            rows, inverse = np.unique(row_of_draw[draws], return_inverse=True)
            return self.steps[member].sample(*batches.take((obs, action), first[rows]), inverse, rng)

        # Draws of one row mostly share their nodes, except on a busy grid, where each soon has its own.
        load = np.arange(len(row_of_draw)) if self._is_busy_grid else row_of_draw
        with standard_torch():
            return _in_groups(load // self._rows_a_pass, sample_pass)


def _in_groups(groups: np.ndarray, sample: Any) -> Outcome:
    """Call `sample(group, rows)` for each group, and put the outcomes back in the order of the rows."""
    order = np.argsort(groups, kind="stable")
    parts = [sample(groups[rows[0]], rows) for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)]
    outcome: Outcome = parts[0] if len(parts) == 1 else batches.take(batches.concatenate(parts), np.argsort(order))
    return outcome
