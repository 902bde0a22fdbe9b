"""One step of one network, in plain torch: the next observation, then termination and reward."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.transition import TransitionCodec
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Outcome
from worldmodels.model.posterior import Posterior
from worldmodels.model.support import Support
from worldmodels.nets.generator import Generator
from worldmodels.nets.samplers import DeduplicatingSampler, Greedy, Rows, Sampler, WithoutReplacementSampler
from worldmodels.nets.signature import Condition, OutcomeChoices
from worldmodels.training.examples import take


class StepTensors(NamedTuple):
    """The distinct next states that a sampler reached, and the payoffs that it reached from those."""

    rows: Rows  # the condition behind each next state
    cells: Tensor
    columns: Tensor
    states: Rows  # the next state behind each payoff
    payoff: Tensor  # terminated and reward


class Nodes(NamedTuple):
    """One entry for each node that a sampler ended with."""

    row: np.ndarray
    state: np.ndarray  # its place among the next observations
    reward: np.ndarray
    terminated: np.ndarray
    known: np.ndarray
    conserves: np.ndarray  # whether it keeps the counts of tiles that the data kept


@dataclass(frozen=True)
class NetworkStep:
    codec: TransitionCodec
    support: Support
    generator: Any
    posterior: Posterior | None
    payoff_generator: Generator
    stochastic: bool
    redraws: int  # cell by cell, a network now and then drops or doubles an object; such a draw is made again

    def __call__(self, condition: Condition, inputs: Tensor, sampler: Sampler) -> StepTensors:
        rows, choices = self.generator.sample(condition, sampler if self.stochastic else Greedy(sampler))
        condition, inputs = take((condition, inputs), rows)
        cells, columns = self.codec.decode(condition, inputs, choices)
        return StepTensors(rows, cells, columns, *self.payoff(condition, inputs, choices, cells, columns, sampler))

    def known(self, condition: Condition, inputs: Tensor) -> Tensor:
        known = self.support.contains(self.codec, condition, inputs)
        if self.posterior is None:
            return known
        return known & (self.posterior.leverage(self.generator, condition) <= self.posterior.limit)

    def payoff(
        self,
        condition: Condition,
        inputs: Tensor,
        choices: OutcomeChoices,
        cells: Tensor,
        columns: Tensor,
        sampler: Sampler,
    ) -> tuple[Rows, Tensor]:
        states, chosen = self.payoff_generator.sample(
            self.codec.payoff_condition(condition, choices, cells, columns), sampler
        )
        return states, self.codec.decode_payoff(inputs[states], columns[states], chosen)

    def sample(
        self, obs: Batch, action: Batch, row_of_draw: np.ndarray, rng: np.random.Generator, attempt: int = 0
    ) -> Outcome:
        """One outcome for each entry of `row_of_draw`, an index into the distinct `obs` and `action`."""
        draws = DeduplicatingSampler(row_of_draw, rng)
        next_obs, nodes = self.outcomes(obs, action, draws)
        _, state, reward, terminated, known, conserves = batches.take(nodes, draws.node_of_draw)
        outcome = Outcome(batches.take(next_obs, state), reward, terminated, known)
        if attempt < self.redraws and self.stochastic and not conserves.all():
            rows, again = np.unique(row_of_draw[~conserves], return_inverse=True)
            batches.put(outcome, ~conserves, self.sample(*batches.take((obs, action), rows), again, rng, attempt + 1))
        return outcome

    def outcomes(self, obs: Batch, action: Batch, sampler: Sampler) -> tuple[Batch, Nodes]:
        """The distinct next observations that the sampler reaches, and its last nodes."""
        codec = self.codec
        now, inputs, condition = codec.read(obs, action)
        known = self.known(condition, inputs).numpy() & now.familiar
        drawn = self(condition, inputs, sampler)
        cells, rows = drawn.cells.numpy(), torch.arange(len(known))[drawn.rows].numpy()
        state = torch.arange(len(cells))[drawn.states].numpy()
        conserves = codec.moves.conserves(now.cells[rows], cells) if codec.moves else np.ones(len(rows), bool)
        ends, reward = drawn.payoff.numpy().T
        nodes = Nodes(rows[state], state, reward, ends > 0, known[rows[state]], conserves[state])
        return codec.layout.write(drawn.columns.numpy(), cells, obs, rows), nodes

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """The mean next observation: the blur that squared error trains."""
        first, inverse = batches.distinct((obs, action))
        obs, action = batches.take((obs, action), first)
        _, inputs, condition = self.codec.read(obs, action)
        branches = WithoutReplacementSampler(len(inputs), 32, torch.Generator().manual_seed(int(rng.integers(1 << 62))))
        rows, choices = self.generator.sample(condition, branches)
        cells, columns = self.codec.decode(take(condition, rows), inputs[rows], choices)
        outcomes = self.codec.layout.write(columns.numpy(), cells.numpy(), obs, torch.arange(len(first))[rows].numpy())
        weights = (branches.weights / branches.weights.sum(dim=1, keepdim=True)).numpy()
        return batches.map_leaves(
            lambda leaf: np.einsum("bk,bk...->b...", weights, leaf.reshape(*weights.shape, *leaf.shape[1:]))[inverse],
            outcomes,
        )
