"""Everything between a data set's spaces and a network's tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from worldmodels.codecs.column_fit import fit_columns
from worldmodels.codecs.columns import ColumnCodec
from worldmodels.codecs.domain import ColumnDomain
from worldmodels.codecs.inputs import InputCodec
from worldmodels.codecs.layout import ObservationLayout, ParsedObs
from worldmodels.codecs.moves import GridMoveCodec, tiles_gained
from worldmodels.codecs.rewards import AdditiveReward
from worldmodels.codecs.termination import TerminationBounds
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.nets.signature import Condition, OptionValues, OutcomeChoices, Signature
from worldmodels.storage.manifest import stored


class ParsedTransitions(NamedTuple):
    now: ParsedObs
    action: Batch
    after: ParsedObs
    payoff: np.ndarray  # (n, 2): terminated and reward

    @classmethod
    def of(cls, data: Transitions, layout: ObservationLayout) -> Self:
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

    layout: ObservationLayout
    moves: GridMoveCodec | None
    inputs: InputCodec
    columns: ColumnCodec
    end_limits: TerminationBounds | None
    additive_reward: AdditiveReward | None
    payoffs: ColumnCodec
    nominal: np.ndarray  # which of the input columns are categories

    @classmethod
    def fit(
        cls,
        steps: ParsedTransitions,
        layout: ObservationLayout,
        action_space: gym.Space,
        previous: TransitionCodec | None,
    ) -> Self:
        now, action, after, payoff = steps
        inputs, observed = input_columns(now, action).numpy(), ColumnDomain.joined(layout.domains)
        history = ColumnDomain.unbounded(now.history.shape[1], latent=True)
        domain = ColumnDomain.joined([observed, history, *map(ColumnDomain.of, leaf_spaces(action_space).values())])
        old_moves, old_inputs, old_columns, old_payoffs = (
            (previous.moves, previous.inputs, previous.columns, previous.payoffs) if previous else (None,) * 4
        )
        tiles, columns = layout.tiles, fit_columns(inputs, after.columns, observed, old_columns)
        limits = TerminationBounds.fit(after.columns, payoff[:, 0] > 0) if layout.lossless else None
        both = torch.from_numpy(inputs), torch.from_numpy(after.columns)
        seen = _payoff_inputs(limits, *both).numpy()
        payoffs = fit_columns(seen, payoff, ColumnDomain.unbounded(2), old_payoffs, have_past=False)
        input_codec = InputCodec.fit(inputs, domain, columns, old_inputs)
        is_open = not any(layout.parts) and 1 not in payoffs.formulas.columns
        return cls(
            layout=layout,
            moves=GridMoveCodec.fit(now.cells, after.cells, tiles.grid, len(tiles.tiles), old_moves) if tiles else None,
            inputs=input_codec,
            columns=columns,
            end_limits=limits,
            additive_reward=AdditiveReward.fit(input_codec, *both, payoff[:, 1]) if is_open else None,
            payoffs=payoffs,
            nominal=domain.nominal,
        )

    @cached_property
    def signature(self) -> Signature:
        grid = self.moves.signature if self.moves else None
        cells, tiles = (grid.shape[0] * grid.shape[1], grid.tiles) if grid else (0, 0)
        vocabularies = {str(index): len(values) + 1 for index, values in self.inputs.vocabularies.items()}
        return Signature(cells, tiles, vocabularies, self.inputs.names, grid, *_outputs(self.columns, self.inputs))

    @cached_property
    def payoff_signature(self) -> Signature:
        cells, tiles, vocabularies, numbers, _, options, reals, _ = self.signature
        width = len(self.columns.counts)
        later = {f"next {name}": size for name, size in vocabularies.items() if int(name) < width}
        vocabularies = vocabularies | later | {f"option {name}": len(each) for name, each in options.items()}
        numbers = numbers + [f"next {index}" for index in range(width)] + [f"real {name}" for name in reals]
        numbers += [f"gained {tile}" for tile in range(tiles)] + ["beyond a limit"] * bool(self.end_limits)
        return Signature(2 * cells, tiles, vocabularies, numbers, None, *_outputs(self.payoffs, None))

    def read(self, obs: Batch, action: Batch) -> tuple[ParsedObs, Tensor, Condition]:
        now = self.layout.parse(obs)
        inputs = input_columns(now, action)
        return now, inputs, self.condition(torch.from_numpy(now.cells), inputs)

    def condition(self, cells: Tensor, inputs: Tensor, sites: int | None = None) -> Condition:
        """`sites` is how many of them each row gets; by default, as many as any row needs."""
        found = self.moves.sites(cells, sites) if self.moves else cells.long()
        tokens = list(self.inputs.tokens(inputs).values())
        return Condition(cells, found, tokens, self.inputs.numbers(inputs), self.columns.allowed(inputs))

    def encode(self, condition: Condition, inputs: Tensor, after: ParsedObs) -> tuple[OutcomeChoices, Tensor]:
        """The choices that lead to `after`, and the rows for which there are any."""
        picks, reals, possible = self.columns.encode(inputs, torch.from_numpy(after.columns), condition.allowed)
        moves = condition.sites
        if self.moves:
            moves = torch.from_numpy(self.moves.encode(condition.cells.numpy(), after.cells)).gather(1, moves)
            reached = self.moves.apply(condition.cells, condition.sites, moves)
            possible &= (reached == torch.from_numpy(after.cells)).all(dim=1)
        return OutcomeChoices(moves, picks, reals), possible & torch.from_numpy(after.familiar)

    def decode(self, condition: Condition, inputs: Tensor, choices: OutcomeChoices) -> tuple[Tensor, Tensor]:
        """The cells and columns that `choices` lead to."""
        cells = self.moves.apply(condition.cells, condition.sites, choices.moves) if self.moves else condition.cells
        return cells, self.columns.decode(inputs, choices.picks, choices.reals)

    def payoff_condition(
        self, condition: Condition, choices: OutcomeChoices, cells: Tensor, columns: Tensor
    ) -> Condition:
        """The state before and after a step, and the change between them, on which rewards often depend."""
        numbers = [condition.numbers, self.inputs.standardised(columns), choices.reals]
        if self.moves:
            numbers.append(tiles_gained(condition.cells, cells, self.moves.tiles))
        allowed: list[Tensor] = []
        if self.end_limits:
            numbers.append(exceeded := self.end_limits.exceeded(columns).float())
            for column in self.payoffs.choice_columns:  # beyond a limit, the only option is to end
                values = torch.from_numpy(self.payoffs.options(column).centre)
                allowed.append((exceeded == 0) | ((values > 0) | (column != 0)))
        tokens = [*condition.tokens, *self.inputs.tokens(columns).values(), *choices.picks]
        cells = torch.cat([condition.cells, cells], dim=1)
        return Condition(cells, condition.sites[:, :0], tokens, torch.cat(numbers, dim=1), allowed)

    def encode_payoff(self, inputs: Tensor, columns: Tensor, payoff: Tensor) -> OutcomeChoices:
        seen = _payoff_inputs(self.end_limits, inputs, columns)
        picks, reals, _ = self.payoffs.encode(seen, payoff, self.payoffs.allowed(seen))
        return OutcomeChoices(seen[:, :0].long(), picks, reals)

    def decode_payoff(self, inputs: Tensor, columns: Tensor, choices: OutcomeChoices) -> Tensor:
        """(n, 2): terminated and reward."""
        seen = _payoff_inputs(self.end_limits, inputs, columns)
        payoff = self.payoffs.decode(seen, choices.picks, choices.reals)
        if self.additive_reward is None:
            return payoff
        exact = self.additive_reward(self.inputs, inputs, columns)
        reward = torch.where(exact == exact, exact, payoff[:, 1])
        return self.payoffs.legal(torch.stack([payoff[:, 0], reward], dim=1))


def _payoff_inputs(limits: TerminationBounds | None, inputs: Tensor, columns: Tensor) -> Tensor:
    """What a payoff's formula may use, after zeros in the place of the present values that a payoff lacks."""
    nothing = torch.zeros(len(inputs), 2, dtype=torch.float64)
    return torch.cat([nothing, limits.exceeded(columns) if limits else nothing[:, :1], inputs, columns], dim=1)


def _outputs(
    columns: ColumnCodec, inputs: InputCodec | None
) -> tuple[dict[str, np.ndarray], list[str], dict[str, OptionValues]]:
    """The last three fields of a signature. `inputs` has the units of the columns' present values, if they have any."""
    options, ordered = {}, {}
    for column in columns.choice_columns:
        own = columns.options(column)
        options[str(column)] = own.scale > 0
        if columns.ordered[column]:
            centre, scale = (
                (inputs.centre[column], inputs.scale[column]) if inputs else (own.centre.mean(), own.centre.std())
            )
            offset = (own.centre - (1 - own.carry) * centre) / scale
            ordered[str(column)] = OptionValues(column if inputs else 0, own.carry, offset)
    return options, list(map(str, columns.real_columns)), ordered
