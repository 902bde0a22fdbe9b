"""Fitting action masks, which is the same for every family."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.masks import chosen, mask_parts
from worldmodels.data.transitions import Transitions
from worldmodels.model.masks import ActionMasks, MaskInputs, mask_logits
from worldmodels.nets.layers import Linear
from worldmodels.nets.weights import load_weights, weights_of
from worldmodels.training.examples import Examples
from worldmodels.training.job import Job
from worldmodels.training.optimiser import MOMENTUM, Optimiser
from worldmodels.training.schedule import Budget
from worldmodels.training.torch_state import standard_torch
from worldmodels.training.trainer import train

_NAME, _WIDTH, _FILTERS, _RATE = "action masks", 64, 32, 2e-2
# An L1 weight, divided by sqrt(rows). A rule hangs on few inputs, and others only help to learn the data by heart.
_LASSO = 0.1
_FEW_VALUES, _MOST_SIDE, _CELLS_A_BATCH = 16, 32, 8192
_KEPT_BYTES, _TRAINING_BYTES, _MOST_ROWS = 1 << 20, 64 << 20, 200_000
_ENOUGH_TO_HOLD_OUT, _MARGIN = 200, 0.01


def fit_masks(
    data: Transitions, job: Job, previous: ActionMasks | None, *, steps: int | None, keep_all: bool
) -> ActionMasks | None:
    """None if neither the data nor the model that it continues has masks. `keep_all` stores every observation."""
    if data.action_mask is None:
        if previous is None:
            return None
        return dataclasses.replace(previous, tried=previous.tried | _tried(data, previous(data.obs)))
    states, visits, legal = _tally(data, previous)
    share, rng = legal / visits[:, None], np.random.default_rng(job.seed)
    rows = rng.permutation(len(visits))[: min(_MOST_ROWS, _TRAINING_BYTES // batches.row_bytes(states) + 1)]
    sample = batches.take(states, rows)
    inputs = _inputs_for(sample)
    goes_on = previous is not None and _same_places(inputs, previous.inputs)
    inputs, start = (previous.inputs, previous.weights) if previous and goes_on else (inputs, None)
    masks = ActionMasks(
        action_space=data.action_space,
        states=states,
        visits=visits,
        legal=legal,
        tried=_tried(data, data.action_mask) | (previous.tried if previous else False),
        inputs=inputs,
        weights=_train(inputs, sample, share[rows], start, steps, job),
    )
    if keep_all or len(visits) <= (room := _KEPT_BYTES // batches.row_bytes(states)):
        return masks
    kept = (masks.predicted(states) * np.where(share >= 0.5, 1, -1) < _MARGIN).any(axis=1)
    kept[rows[: room + 1]] = True
    return dataclasses.replace(masks, states=batches.take(states, kept), visits=visits[kept], legal=legal[kept])


def _tally(data: Transitions, previous: ActionMasks | None) -> tuple[Batch, np.ndarray, np.ndarray]:
    """The distinct observations, their visits, and how often each choice was legal."""
    final: Any = data.next_action_mask
    # An env that hides its final mask is logged as allowing everything, and one that shows it may allow nothing.
    telling = ~((data.terminated | data.truncated) & final.all(axis=1)) & (np.diff(data.episode, append=-1) != 0)
    telling &= np.all([final[:, part].any(axis=1) for part in mask_parts(data.action_space)], axis=0)
    ones = np.ones(len(data), np.int32)
    parts = [(data.obs, ones, data.action_mask), batches.take((data.next_obs, ones, final), telling)]
    if previous:  # observations are looked up by their bytes, so the old ones take the data's dtypes
        old = batches.map_leaves(lambda new, leaf: leaf.astype(new.dtype), data.obs, previous.states)
        parts.append((old, previous.visits, previous.legal))
    obs, visits, legal = batches.concatenate(parts)
    first, inverse = batches.distinct(obs)
    sums = np.stack([np.bincount(inverse, column) for column in (visits, *legal.T)], axis=1).astype(np.int32)
    return batches.take(obs, first), sums[:, 0], sums[:, 1:]


def _tried(data: Transitions, masks: np.ndarray) -> np.ndarray:
    places = chosen(data.action_space, np.broadcast_to(np.arange(masks.shape[1]), masks.shape), data.action)
    return np.bincount(places[~chosen(data.action_space, masks, data.action)], minlength=masks.shape[1]) > 0


def _inputs_for(obs: Batch) -> MaskInputs:
    """The first picture or board is read as a grid, and everything else as columns."""
    columns: list[int] = []
    flags: list[tuple[int, float]] = []
    units: list[tuple[float, float]] = []
    grid, flagged, offset = None, False, 0
    for leaf in batches.leaves(obs):
        values = batches.flat(leaf)
        if grid is None and (cells := _cells(leaf)) is not None:
            shown = values[:, cells.ravel()]
            kinds, places = np.unique(shown), (offset + cells.ravel()).tolist()
            first = len(flags) if (flagged := len(kinds) <= _FEW_VALUES) else len(columns)
            if flagged:
                flags += [(place, kind) for place in places for kind in kinds]
            else:
                columns, units = columns + places, units + [(shown.mean(), shown.std(dtype=float))] * len(places)
            grid = np.arange(first, len(flags) if flagged else len(columns)).reshape(*cells.shape[:2], -1)
        else:
            for place, column in enumerate(values.T, offset):
                columns.append(place)
                units.append((column.mean(dtype=float), column.std(dtype=float) or 1.0))
                if 2 < len(kinds := np.unique(column)) <= _FEW_VALUES:
                    flags += [(place, kind) for kind in kinds]
        offset += values.shape[1]
    patches = np.empty((0, 0), np.int64)
    if grid is not None:
        padded = np.pad(grid + flagged * len(columns), [(1, 1), (1, 1), (0, 0)], constant_values=-1)
        patches = sliding_window_view(padded, (3, 3), axis=(0, 1)).reshape(-1, 9 * grid.shape[2]).copy()
    (centre, scale), (flag_columns, flag_values) = (np.array(part, float).reshape(-1, 2).T for part in (units, flags))
    return MaskInputs(np.array(columns, np.int64), centre, scale, flag_columns.astype(np.int64), flag_values, patches)


def _cells(leaf: np.ndarray) -> np.ndarray | None:
    """A grid's places as (height, width, channels), with one pixel standing for each solid block."""
    if leaf.ndim not in (3, 4):
        return None
    places = np.atleast_3d(np.arange(leaf[0].size).reshape(leaf.shape[1:]))
    if places.shape[0] < min(places.shape[1:]):
        places = np.moveaxis(places, 0, 2)
    if min(places.shape[:2]) < 3:
        return None
    for _ in range(2):
        lines = batches.flat(leaf[:1000])[:, places]
        edges = np.flatnonzero((lines[:, 1:] != lines[:, :-1]).any(axis=(0, 2, 3))) + 1
        block = max(np.gcd.reduce([*edges, len(places)]), -(-len(places) // _MOST_SIDE))
        places = places[::block].swapaxes(0, 1)
    return places


def _same_places(first: MaskInputs, second: MaskInputs) -> bool:
    names = "columns", "flag_columns", "flag_values", "patches"
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in names)


@standard_torch()
@torch.enable_grad()
def _train(
    inputs: MaskInputs, obs: Batch, share: np.ndarray, start: dict[str, np.ndarray] | None, steps: int | None, job: Job
) -> dict[str, np.ndarray]:
    rng, rows = job.rng(_NAME), len(share)
    network = _network(inputs, share, rng)
    if start is not None:
        load_weights(network, start)
    if start is not None or np.ptp(share, axis=0).any():
        held_out = (torch.arange(rows) % 10 == 0).double() * (rows >= _ENOUGH_TO_HOLD_OUT)
        examples = Examples((torch.from_numpy(inputs(obs)), torch.tensor(share).float()), 1 - held_out, held_out, rows)
        size = int(np.clip(_CELLS_A_BATCH // max(1, len(inputs.patches)), 32, 512))
        budget = Budget.for_rows(rows, size, steps=None, effort=0.5, least=0.5)
        if steps:
            budget = Budget.for_rows(rows, size, steps=min(steps, budget.most))
        optimiser = Optimiser(network.to(job.device), _RATE, MOMENTUM)
        objective = _Legality([optimiser], torch.tensor(inputs.patches).to(job.device), _LASSO / rows**0.5)
        train(_NAME, objective, examples, budget, rng, job)
    return weights_of(network)


def _network(inputs: MaskInputs, share: np.ndarray, rng: torch.Generator) -> nn.ParameterDict:
    """The weights of `mask_logits`, which begin by giving each choice its overall rate."""
    sizes = {"input": (inputs.width, _WIDTH), "hidden": (_WIDTH, _WIDTH)}
    if len(inputs.patches):
        sizes |= {"patch": (inputs.patches.shape[1], _FILTERS), "pooled": (_FILTERS, _WIDTH)}
    weights: dict[str, Tensor] = {}
    for name, size in sizes.items():
        layer = Linear(*size, rng)
        weights |= {name: layer.weight.T, f"{name}_bias": layer.bias}
    weights.pop("pooled_bias", None)
    weights |= {"output": torch.zeros(_WIDTH, share.shape[1]), "linear": torch.zeros(inputs.width, share.shape[1])}
    weights["output_bias"] = torch.tensor(share.mean(axis=0)).float().logit(1e-3)
    return nn.ParameterDict({name: nn.Parameter(tensor.detach().contiguous()) for name, tensor in weights.items()})


@dataclass(frozen=True)
class _Legality:
    optimisers: list[Optimiser]
    patches: Tensor
    lasso: float

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        network: Any = self.optimisers[0].network
        penalty = self.lasso * (network["input"].abs().sum() + network["linear"].abs().sum())
        self.optimisers[0].step(self.score(network, rows) @ weight + penalty, progress)

    def score(self, network: Any, rows: Any) -> Tensor:
        logits = mask_logits(network, rows[0], self.patches, torch)
        return F.binary_cross_entropy_with_logits(logits, rows[1], reduction="none").sum(dim=1)
