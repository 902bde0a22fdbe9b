"""One step of one network: the next observation, then termination and reward."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.encoding.encoding import Choices, Condition, Encoding
from worldmodels.models.choosers import Draws, Likeliest, Rows, Sampler
from worldmodels.models.generator import Generator
from worldmodels.models.outcome import Outcome
from worldmodels.models.paper import PaperGenerator
from worldmodels.models.training import take

# Cell by cell, a network now and then drops or doubles an object. As in the paper, such a draw is made again.
_REDRAWS = 4


class Drawn(NamedTuple):
    """The distinct next states that a sampler reached, and the payoffs that it reached from those."""

    rows: Rows  # the condition behind each next state
    cells: Tensor
    columns: Tensor
    states: Rows  # the next state behind each payoff
    payoff: Tensor  # terminated and reward


class Reached(NamedTuple):
    """One entry for each node that a sampler ended with."""

    row: np.ndarray
    state: np.ndarray  # its place among the next observations
    reward: np.ndarray
    terminated: np.ndarray
    known: np.ndarray
    lawful: np.ndarray


class Step(nn.Module):
    def __init__(self, encoding: Encoding, generator: Any, head: Generator, *, noisy: bool) -> None:
        super().__init__()
        self.encoding, self.generator, self.head, self.noisy = encoding, generator, head, noisy

    def forward(self, condition: Condition, inputs: Tensor, sampler: Sampler) -> Drawn:
        rows, choices = _decide(self.generator, condition, sampler if self.noisy else Likeliest(sampler))
        condition, inputs = take((condition, inputs), rows)
        cells, columns = self.encoding.outcome(condition.cells, inputs, choices)
        return Drawn(rows, cells, columns, *self._payoff(condition, inputs, choices, cells, columns, sampler))

    def sample(
        self, obs: Batch, action: Batch, row_of_draw: np.ndarray, rng: np.random.Generator, redraws: int = _REDRAWS
    ) -> Outcome:
        """One outcome for each entry of `row_of_draw`, an index into the distinct `obs` and `action`."""
        if isinstance(self.generator, PaperGenerator):
            return self._sample_pixels(*batches.take((obs, action), row_of_draw), rng)
        draws = Draws(row_of_draw, rng)
        next_obs, every = self.outcomes(obs, action, draws)
        _, state, reward, terminated, known, lawful = (values[draws.node_of_draw] for values in every)
        outcome = Outcome(batches.take(next_obs, state), reward, terminated, known)
        if redraws and self.noisy and not lawful.all():
            rows, again = np.unique(row_of_draw[~lawful], return_inverse=True)
            redrawn = self.sample(*batches.take((obs, action), rows), again, rng, redraws - 1)
            batches.put(tuple(outcome), ~lawful, tuple(redrawn))
        return outcome

    def outcomes(self, obs: Batch, action: Batch, sampler: Sampler) -> tuple[Batch, Reached]:
        """The distinct next observations that the sampler reaches, and its last nodes."""
        encoding = self.encoding
        now, inputs, condition = encoding.read(obs, action)
        known = encoding.known(condition, inputs).numpy() & now.familiar
        drawn = self(condition, inputs, sampler)
        cells, rows = drawn.cells.numpy(), torch.arange(len(known))[drawn.rows].numpy()
        state = torch.arange(len(cells))[drawn.states].numpy()
        lawful = encoding.moves.lawful(now.cells[rows], cells) if encoding.moves else np.ones(len(rows), bool)
        ends, reward = drawn.payoff.numpy().T
        reached = Reached(rows[state], state, reward, ends > 0, known[rows[state]], lawful[state])
        return encoding.layout.write(drawn.columns.numpy(), cells, obs, rows), reached

    def _sample_pixels(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        encoding, draws = self.encoding, Draws(np.arange(len(obs)), rng)
        now, inputs, condition = encoding.read(obs, action)
        next_obs = encoding.snap(self.generator.draw(obs, action, rng, noisy=self.noisy))
        after = encoding.layout.read(next_obs)
        reached = (
            encoding.choices(now, inputs, after)[0],
            torch.from_numpy(after.cells),
            torch.from_numpy(after.columns),
        )
        ends, reward = self._payoff(condition, inputs, *reached, draws)[1].numpy()[draws.node_of_draw].T
        return Outcome(next_obs, reward, ends > 0, encoding.known(condition, inputs).numpy() & now.familiar)

    def _payoff(
        self, condition: Condition, inputs: Tensor, choices: Choices, cells: Tensor, columns: Tensor, sampler: Sampler
    ) -> tuple[Rows, Tensor]:
        seen = self.encoding.payoff_condition(condition, inputs, choices, cells, columns)
        states, decided = _decide(self.head, seen, sampler)
        return states, self.encoding.payoff(decided)


def _decide(generator: Generator, condition: Condition, sampler: Sampler) -> tuple[Rows, Choices]:
    context = generator.read(condition)
    path, mixture = generator.walk(context, sampler)
    nodes, reals = (None, path.moves[:, :0].float()) if mixture is None else sampler.reals(mixture)
    path = path if nodes is None else path.take(nodes)
    return path.rows, generator.choices_of(context, path, reals)
