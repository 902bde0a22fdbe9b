"""Sampling from a fitted neural family."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.container import record
from worldmodels.data.randomness import seeded_globals
from worldmodels.encoding.encoding import Choices, Condition, Encoding
from worldmodels.encoding.layout import State
from worldmodels.models.choosers import Branches, Draws, Likeliest
from worldmodels.models.generator import Generator, Path
from worldmodels.models.objectives import log_likelihood
from worldmodels.models.outcome import Outcome
from worldmodels.models.paper import PaperGenerator, Pixels
from worldmodels.models.training import one_thread, take

_CELLS_A_PASS = 1 << 16  # bounds the memory of one pass through a network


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
        self.head = Generator(encoding.payoff_signature, width=64, depth=2, components=3)


@record
@dataclass(frozen=True, eq=False)
class Neural:
    family: str
    encoding: Encoding
    architecture: Architecture
    weights: dict[str, np.ndarray]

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
        first, row_of_draw = batches.distinct((obs, action))
        groups = row_of_draw // self._rows_a_pass * self.architecture.members
        if self.architecture.members > 1:
            groups += rng.integers(self.architecture.members, size=len(groups))
        with torch.inference_mode(), one_thread():
            if not groups.any():
                return self._sample(0, *batches.take((obs, action), first), row_of_draw, rng)
            order = np.argsort(groups, kind="stable")
            parts = []
            for draws in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
                rows, inverse = np.unique(row_of_draw[draws], return_inverse=True)
                member = groups[draws[0]] % self.architecture.members
                parts.append(tuple(self._sample(member, *batches.take((obs, action), first[rows]), inverse, rng)))
        return Outcome(*batches.take(batches.concatenate(parts), np.argsort(order)))

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        if self.architecture.pixels is None and self.family != "deterministic":
            return self.sample(obs, action, rng).next_obs  # a branch is a whole outcome already
        with torch.inference_mode(), one_thread():
            if self.architecture.pixels:
                return self.networks.members[0].draw(obs, action, rng, noisy=self.family != "deterministic")
            first, inverse = batches.distinct((obs, action))
            return batches.take(self._mean(*batches.take((obs, action), first), rng), inverse)

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        encoding, parts = self.encoding, []
        with torch.inference_mode(), one_thread():
            for start in range(0, batches.size(obs), self._rows_a_pass):
                rows = slice(start, start + self._rows_a_pass)
                now, inputs, condition = self._read(*batches.take((obs, action), rows))
                choices, possible = encoding.choices(now, inputs, encoding.layout.read(batches.take(next_obs, rows)))
                each = torch.stack([log_likelihood(member, condition, choices) for member in self.networks.members])
                units = encoding.changes.real_mask(choices.picks, choices.reals).double() @ torch.tensor(
                    np.log(encoding.changes.scale)
                )
                parts.append((each.logsumexp(dim=0) - math.log(len(each)) - units).masked_fill(~possible, -math.inf))
        return torch.cat(parts).numpy()

    @cached_property
    def _rows_a_pass(self) -> int:
        moves = self.encoding.moves
        busy_cells = self.encoding.signature.cells if moves and not moves.single else 1
        return _CELLS_A_PASS // (max(16, busy_cells) if self.encoding.layout.lossless else 256) or 1

    def _read(self, obs: Batch, action: Batch) -> tuple[State, Tensor, Condition]:
        now = self.encoding.layout.read(obs)
        inputs = self.encoding.inputs(now, action)
        return now, inputs, self.encoding.condition(now.cells, inputs)

    def _sample(
        self, member: int, obs: Batch, action: Batch, row_of_draw: np.ndarray, rng: np.random.Generator
    ) -> Outcome:
        """One outcome for each entry of `row_of_draw`, an index into the distinct `obs` and `action`."""
        encoding, generator, noisy = self.encoding, self.networks.members[member], self.family != "deterministic"
        now, inputs, condition = self._read(obs, action)
        known = (encoding.known(condition, inputs).numpy() & now.familiar)[row_of_draw]
        if self.architecture.pixels:
            rows, node_of_draw = torch.from_numpy(row_of_draw), np.arange(len(row_of_draw))
            drawn = generator.draw(*batches.take((obs, action), row_of_draw), rng, noisy=noisy)
            next_obs = encoding.snap(drawn)
            after = encoding.layout.read(next_obs)
            condition, inputs = take((condition, inputs), rows)
            choices, _ = encoding.choices(now.take(row_of_draw), inputs, after)
            cells, columns = torch.from_numpy(after.cells), torch.from_numpy(after.columns)
        else:
            draws = Draws(row_of_draw, rng) if noisy else Likeliest(row_of_draw, rng)
            rows, choices = _draw(generator, condition, draws, noisy=noisy)
            condition, inputs = take((condition, inputs), rows)
            cells, columns = encoding.outcome(condition.cells, inputs, choices)
            node_of_draw = draws.node_of_draw
            next_obs = batches.take(encoding.layout.write(cells.numpy(), columns.numpy(), obs, rows.numpy()), node_of_draw)
        draws = Draws(node_of_draw, rng)
        payoff_condition = encoding.payoff_condition(condition, inputs, choices, cells, columns)
        payoff = encoding.payoff(_draw(self.networks.head, payoff_condition, draws, noisy=True)[1]).numpy()
        return Outcome(next_obs, payoff[draws.node_of_draw, 1], payoff[draws.node_of_draw, 0] > 0, known)

    def _mean(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """The odds-weighted blur that squared error trains."""
        generator = self.networks.members[0]
        _, inputs, condition = self._read(obs, action)
        context = generator.read(condition)
        branches = Branches(len(inputs), 32, torch.Generator().manual_seed(int(rng.integers(1 << 62))))
        path, mixture = generator.walk(context, branches)
        reals = torch.empty(len(path.rows), 0) if mixture is None else mixture.mean[:, 0]
        choices = generator.choices_of(context, path, reals)
        cells, columns = self.encoding.outcome(condition.cells[path.rows], inputs[path.rows], choices)
        outcomes = self.encoding.layout.write(cells.numpy(), columns.numpy(), obs, path.rows.numpy())
        odds = (branches.weights / branches.weights.sum(dim=1, keepdim=True)).numpy()
        return batches.map_leaves(
            lambda leaf: np.einsum("bk,bk...->b...", odds, leaf.reshape(*odds.shape, *leaf.shape[1:])), outcomes
        )


def _draw(generator: Generator, condition: Condition, draws: Draws, *, noisy: bool) -> tuple[Tensor, Choices]:
    """The distinct outcomes drawn, and the condition of each. `draws.node_of_draw` then indexes them."""
    context = generator.read(condition)
    path, mixture = generator.walk(context, draws)
    if mixture is None:
        return path.rows, generator.choices_of(context, path, torch.empty(len(path.rows), 0))
    component = torch.from_numpy(draws.pick(mixture.log_odds.exp().numpy()))
    nodes = torch.from_numpy(draws.node_of_draw)
    reals = mixture.mean[nodes, component]
    if noisy:
        noise = torch.from_numpy(draws.rng.standard_normal(reals.shape, np.float32))
        reals = reals + mixture.log_scale[nodes, component].exp() * noise
    draws.node_of_draw = np.arange(len(nodes))
    each: Path = take(path, nodes)
    return each.rows, generator.choices_of(context, each, reals)
