"""Everything between a data set's spaces and a network's tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.columns import ColumnCodec
from worldmodels.codecs.domain import Domain
from worldmodels.codecs.inputs import InputCodec
from worldmodels.codecs.layout import Layout, ParsedObs
from worldmodels.codecs.moves import MoveCodec, tiles_gained
from worldmodels.codecs.options import fit_columns
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.nets.signature import Choices, Condition, Signature
from worldmodels.storage.manifest import stored


class ParsedTransitions(NamedTuple):
    now: ParsedObs
    action: Batch
    after: ParsedObs
    payoff: np.ndarray  # (n, 2): terminated and reward

    @classmethod
    def of(cls, data: Transitions, layout: Layout) -> Self:
        payoff = np.stack([data.terminated, data.reward], axis=1)
        return cls(layout.parse(data.obs), data.action, layout.parse(data.next_obs), payoff)


def input_columns(now: ParsedObs, action: Batch) -> Tensor:
    """The observation's columns, its history and the action, side by side as float64."""
    parts = [now.columns, now.history, *map(batches.flat, batches.leaves(action))]
    return torch.from_numpy(np.concatenate(parts, axis=1))


@stored("codec")
@dataclass(frozen=True, eq=False)
class TransitionCodec:
    """Two questions are put to networks: the next observation, and then the payoff `(terminated, reward)`."""

    layout: Layout
    moves: MoveCodec | None
    inputs: InputCodec
    columns: ColumnCodec
    payoffs: ColumnCodec
    nominal: np.ndarray  # which of the input columns are categories

    @classmethod
    def fit(
        cls, steps: ParsedTransitions, layout: Layout, action_space: gym.Space, previous: "TransitionCodec | None"
    ) -> Self:
        now, action, after, payoff = steps
        inputs, observed = input_columns(now, action).numpy(), Domain.joined(layout.domains)
        history = Domain.unbounded(now.history.shape[1], latent=True)
        domain = Domain.joined([observed, history, *map(Domain.of, leaf_spaces(action_space).values())])
        old_moves, old_inputs, old_columns, old_payoffs = (
            (previous.moves, previous.inputs, previous.columns, previous.payoffs) if previous else (None,) * 4
        )
        tiles = layout.tiles
        return cls(
            layout=layout,
            moves=MoveCodec.fit(now.cells, after.cells, tiles.grid, len(tiles.tiles), old_moves) if tiles else None,
            inputs=InputCodec.fit(inputs, domain, old_inputs),
            columns=fit_columns(inputs, after.columns, observed, old_columns),
            payoffs=fit_columns(None, payoff, Domain.unbounded(2), old_payoffs),
            nominal=domain.nominal,
        )

    @cached_property
    def signature(self) -> Signature:
        grid = self.moves.signature if self.moves else None
        cells, tiles = (grid.shape[0] * grid.shape[1], grid.tiles) if grid else (0, 0)
        vocabularies = {str(index): len(values) + 1 for index, values in self.inputs.vocabularies.items()}
        return Signature(cells, tiles, vocabularies, self.inputs.names, grid, *_outputs(self.columns))

    @cached_property
    def payoff_signature(self) -> Signature:
        cells, tiles, vocabularies, numbers, _, options, reals = self.signature
        width = len(self.columns.counts)
        later = {f"next {name}": size for name, size in vocabularies.items() if int(name) < width}
        vocabularies = vocabularies | later | {f"option {name}": len(each) for name, each in options.items()}
        numbers = numbers + [f"next {index}" for index in range(width)] + [f"real {name}" for name in reals]
        numbers += [f"gained {tile}" for tile in range(tiles)]
        return Signature(2 * cells, tiles, vocabularies, numbers, None, *_outputs(self.payoffs))

    def read(self, obs: Batch, action: Batch) -> tuple[ParsedObs, Tensor, Condition]:
        now = self.layout.parse(obs)
        inputs = input_columns(now, action)
        return now, inputs, self.condition(torch.from_numpy(now.cells), inputs)

    def condition(self, cells: Tensor, inputs: Tensor, sites: int | None = None) -> Condition:
        """`sites` is how many of them each row gets; by default, as many as any row needs."""
        found = self.moves.sites(cells, sites) if self.moves else cells.long()
        tokens = list(self.inputs.tokens(inputs).values())
        return Condition(cells, found, tokens, self.inputs.numbers(inputs), self.columns.allowed(inputs))

    def encode(self, condition: Condition, inputs: Tensor, after: ParsedObs) -> tuple[Choices, Tensor]:
        """The choices that lead to `after`, and the rows for which there are any."""
        picks, reals, possible = self.columns.encode(inputs, torch.from_numpy(after.columns), condition.allowed)
        moves = condition.sites
        if self.moves:
            moves = torch.from_numpy(self.moves.encode(condition.cells.numpy(), after.cells)).gather(1, moves)
            reached = self.moves.apply(condition.cells, condition.sites, moves)
            possible &= (reached == torch.from_numpy(after.cells)).all(dim=1)
        return Choices(moves, picks, reals), possible & torch.from_numpy(after.familiar)

    def decode(self, condition: Condition, inputs: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        """The cells and columns that `choices` lead to."""
        cells = self.moves.apply(condition.cells, condition.sites, choices.moves) if self.moves else condition.cells
        return cells, self.columns.decode(inputs, choices.picks, choices.reals)

    def payoff_condition(self, condition: Condition, choices: Choices, cells: Tensor, columns: Tensor) -> Condition:
        """The state before and after a step, and the change between them, on which rewards often depend."""
        numbers = [condition.numbers, self.inputs.standardised(columns), choices.reals]
        if self.moves:
            numbers.append(tiles_gained(condition.cells, cells, self.moves.tiles))
        tokens = [*condition.tokens, *self.inputs.tokens(columns).values(), *choices.picks]
        cells = torch.cat([condition.cells, cells], dim=1)
        return Condition(cells, condition.sites[:, :0], tokens, torch.cat(numbers, dim=1), [])

    def encode_payoff(self, payoff: Tensor) -> Choices:
        nothing = torch.zeros_like(payoff)
        picks, reals, _ = self.payoffs.encode(nothing, payoff, self.payoffs.allowed(nothing))
        return Choices(nothing[:, :0].long(), picks, reals)

    def decode_payoff(self, choices: Choices) -> Tensor:
        """(n, 2): terminated and reward."""
        nothing = torch.zeros(len(choices.reals), 2, dtype=torch.float64)
        return self.payoffs.decode(nothing, choices.picks, choices.reals)


def _outputs(columns: ColumnCodec) -> tuple[dict[str, np.ndarray], list[str]]:
    options = {str(column): columns.options(column).scale > 0 for column in columns.choice_columns}
    return options, list(map(str, columns.real_columns))
