"""Everything between a data set's spaces and a network's tensors."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.encoding.changes import Changes
from worldmodels.encoding.columns import Domain, Readings
from worldmodels.encoding.layout import Layout, State, column_domain, join_domains
from worldmodels.encoding.moves import Moves, count_tiles, tiles_gained
from worldmodels.encoding.support import Support
from worldmodels.storage.container import record


class Condition(NamedTuple):
    """What a network is given. Every tensor has the batch axis first."""

    cells: Tensor  # tokens, (n, cells)
    tokens: list[Tensor]  # one (n,) for each few-valued column
    numbers: Tensor  # (n, values), standardised
    allowed: list[Tensor]  # one (n, options) mask for each column that has a choice; none if all are allowed


class Choices(NamedTuple):
    """What a network decides."""

    moves: Tensor  # the move anchored at each cell, (n, cells)
    picks: list[Tensor]  # one (n,) option for each column that has a choice
    reals: Tensor  # (n, free columns), standardised


class Steps(NamedTuple):
    """Transitions whose observations have been read."""

    now: State
    action: Batch
    after: State
    payoff: np.ndarray  # (n, 2): terminated and reward

    @classmethod
    def read(cls, data: Transitions, layout: Layout) -> Self:
        payoff = np.stack([data.terminated, data.reward], axis=1)
        return cls(layout.read(data.obs), data.action, layout.read(data.next_obs), payoff)

    def take(self, rows: np.ndarray) -> "Steps":
        return Steps(self.now.take(rows), batches.take(self.action, rows), self.after.take(rows), self.payoff[rows])


class Signature(NamedTuple):
    """The sizes of a `Condition` and the meaning of its `Choices`: all that a network knows of the world."""

    cells: int
    tiles: int
    vocabularies: list[int]
    numbers: int
    moves: Moves | None
    changes: Changes


@record
@dataclass(frozen=True)
class Encoding:
    """Two questions are put to networks: the next observation, and then the payoff `(terminated, reward)`."""

    layout: Layout
    moves: Moves | None
    readings: Readings  # of the columns, the history and the action, side by side
    changes: Changes
    payoffs: Changes
    nominal: np.ndarray  # which of the read columns are categories
    support: Support | None

    @classmethod
    def fit(cls, steps: Steps, layout: Layout, action_space: gym.Space, previous: "Encoding | None") -> Self:
        if previous and list(map(type, previous.layout.parts)) != list(map(type, layout.parts)):
            previous = None
        now, action, after, payoff = steps
        inputs = _inputs(now, action)
        extra = now.history.shape[1]
        observed = join_domains(layout.domains)
        history = Domain(np.full(extra, -np.inf), np.full(extra, np.inf), np.zeros(extra, bool), np.ones(extra, bool))
        domain = join_domains([observed, history, *map(column_domain, leaf_spaces(action_space).values())])
        payoff_domain = Domain(np.full(2, -np.inf), np.full(2, np.inf), np.zeros(2, bool), np.zeros(2, bool))
        moves = None
        if tiles := layout.tiles:
            moves = Moves.fit(
                now.cells, after.cells, tiles.grid, len(tiles.tiles), previous.moves if previous else None
            )
        points = _support_points(torch.from_numpy(now.cells), torch.from_numpy(inputs), domain.nominal, moves).numpy()
        return cls(
            layout=layout,
            moves=moves,
            readings=Readings.fit(inputs, domain, previous.readings if previous else None),
            changes=Changes.fit(inputs, after.columns, observed, previous.changes if previous else None),
            payoffs=Changes.fit(None, payoff, payoff_domain, previous.payoffs if previous else None),
            nominal=domain.nominal,
            support=Support.fit(points) if points.shape[1] else None,
        )

    @cached_property
    def signature(self) -> Signature:
        cells, tiles = (self.moves.grid[0] * self.moves.grid[1], self.moves.tokens) if self.moves else (0, 0)
        vocabularies = [len(values) + 1 for values in self.readings.vocabularies.values()]
        return Signature(cells, tiles, vocabularies, self.readings.width, self.moves, self.changes)

    @cached_property
    def payoff_signature(self) -> Signature:
        cells, tiles, vocabularies, numbers, _, changes = self.signature
        vocabularies = vocabularies + [vocabularies[place] for place in self._observed_vocabularies]
        vocabularies += [len(options) for options in changes.choices.values()]
        numbers += len(changes.low) + len(changes.free) + tiles
        return Signature(2 * cells, tiles, vocabularies, numbers, None, self.payoffs)

    def read(self, obs: Batch, action: Batch) -> tuple[State, Tensor, Condition]:
        now = self.layout.read(obs)
        inputs = self.inputs(now, action)
        return now, inputs, self.condition(torch.from_numpy(now.cells), inputs)

    def inputs(self, now: State, action: Batch) -> Tensor:
        return torch.from_numpy(_inputs(now, action))

    def condition(self, cells: Tensor, inputs: Tensor) -> Condition:
        readings = self.readings
        return Condition(cells, readings.tokens(inputs), readings.numbers(inputs), self.changes.allowed(inputs))

    def known(self, condition: Condition, inputs: Tensor) -> Tensor:
        """Whether each category was seen in the data, and the numbers lie near it."""
        columns = zip(self.readings.vocabularies, condition.tokens, strict=True)
        tests = [tokens > 0 for index, tokens in columns if self.nominal[index]]
        if self.support:
            tests.append(self.support.contains(_support_points(condition.cells, inputs, self.nominal, self.moves)))
        return reduce(torch.logical_and, tests)

    def choices(self, now: State, inputs: Tensor, after: State) -> tuple[Choices, Tensor]:
        """The choices that lead from `now` to `after`, and the rows for which there are any."""
        moves, possible = self.moves.encode(now.cells, after.cells) if self.moves else (now.cells, after.familiar)
        picks, reals, exact = self.changes.encode(inputs, torch.from_numpy(after.columns))
        return Choices(torch.from_numpy(moves), picks, reals), exact & torch.from_numpy(possible & after.familiar)

    def outcome(self, cells: Tensor, inputs: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        """The cells and columns that `choices` lead to."""
        if self.moves:
            cells = self.moves.apply(cells, choices.moves)
        return cells, self.changes.decode(inputs, choices.picks, choices.reals)

    def snap(self, raw: np.ndarray) -> np.ndarray:
        """The legal Box observations nearest to a network's raw pixels."""
        if tiles := self.layout.tiles:
            return tiles.write(tiles.read(raw)[0])
        space: Any = self.layout.space
        columns = batches.flat(raw).astype(np.float64)
        for index, options in self.changes.options.items() if self.layout.lossless else ():
            if not options.free and index in self.readings.vocabularies:
                values = np.union1d(self.readings.vocabularies[index], options.values)
                columns[:, index] = values[np.abs(columns[:, index, None] - values).argmin(axis=1)]
        snapped = columns.reshape(raw.shape) if space.dtype.kind == "f" else np.rint(columns.reshape(raw.shape))
        result: np.ndarray = snapped.clip(space.low, space.high).astype(space.dtype)
        return result

    def payoff_condition(
        self, condition: Condition, inputs: Tensor, choices: Choices, cells: Tensor, columns: Tensor
    ) -> Condition:
        """The state before and after a step, and the change between them, on which rewards often depend."""
        width = len(self.changes.low)
        later_tokens = (
            self.readings.tokens(torch.cat([columns, inputs[:, width:]], dim=1)) if self._observed_vocabularies else []
        )
        numbers = [condition.numbers, self.readings.standardised(columns), choices.reals]
        if self.moves:
            numbers.append(tiles_gained(condition.cells, cells, self.moves.tokens))
            cells = torch.cat([condition.cells, cells], dim=1)
        tokens = [*condition.tokens, *(later_tokens[place] for place in self._observed_vocabularies), *choices.picks]
        return Condition(cells, tokens, torch.cat([n for n in numbers if n.shape[1]], dim=1), [])

    def payoff_choices(self, payoff: Tensor) -> Choices:
        picks, reals, _ = self.payoffs.encode(torch.zeros_like(payoff), payoff)
        return Choices(torch.empty(len(payoff), 0, dtype=torch.int16), picks, reals)

    def payoff(self, choices: Choices) -> Tensor:
        """(n, 2): terminated and reward."""
        return self.payoffs.decode_absolute(choices.picks, choices.reals)

    @cached_property
    def _observed_vocabularies(self) -> list[int]:
        """The places, among the vocabularies, of those that belong to the observation."""
        return [place for place, index in enumerate(self.readings.vocabularies) if index < len(self.changes.low)]


def _inputs(now: State, action: Batch) -> np.ndarray:
    return np.concatenate([now.columns, now.history, *map(batches.flat, batches.leaves(action))], axis=1)


def _support_points(cells: Tensor, inputs: Tensor, nominal: np.ndarray, moves: Moves | None) -> Tensor:
    """The numbers by which distance from the data is judged. A grid adds how many cells hold each tile."""
    points = inputs[:, torch.from_numpy(np.flatnonzero(~nominal))]
    return torch.cat([points, count_tiles(cells, moves.tokens).double()], dim=1) if moves else points
