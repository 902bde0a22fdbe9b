"""A data set as the weighted examples that networks train on, with some held out."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from worldmodels.codecs.layout import ObservationLayout
from worldmodels.codecs.pixels import pixel_batch
from worldmodels.codecs.transition import ParsedTransitions, TransitionCodec, input_columns
from worldmodels.data import batches
from worldmodels.data.transitions import Transitions
from worldmodels.nets.signature import OutcomeChoices
from worldmodels.training.examples import Examples

_HELD_OUT_SHARE, _MOST_HELD_OUT, _LEAST_ROWS_TO_HOLD_OUT = 0.1, 4000, 50
_FEW_INPUTS = 12
_RECENCY = 3  # how much more than the first row of an online log its last one counts
_JITTERED_ROWS, _NEIGHBOURS = 100_000, 24
_RARE = 30  # an outcome seen less often than this is never held out, lest the network never see it


class TrainingData(NamedTuple):
    """The distinct steps, as each network sees them."""

    transitions: Examples
    payoffs: Examples
    inputs: Tensor  # the input columns of each
    rows: np.ndarray  # and a row of the data that it came from


def parse(
    data: Transitions, layout: ObservationLayout, rng: np.random.Generator
) -> tuple[np.ndarray, ParsedTransitions]:
    """The steps to train on, and the row of `data` behind each.

    A rollout reads its own imperfect camera frames, so the networks meet each real one several times with errors.
    """
    source, steps = np.arange(len(data)), ParsedTransitions.of(data, layout)
    if layout.lossless:
        return source, steps
    source = source.repeat(_JITTERED_ROWS // len(data) + 1)
    steps = batches.take(steps, source)
    return source, steps._replace(now=layout.jittered(steps.now, rng))


def training_data(
    data: Transitions, source: np.ndarray, steps: ParsedTransitions, codec: TransitionCodec, *, online: bool
) -> TrainingData:
    first, inverse = batches.distinct(steps)
    now, action, after, payoff = batches.take(steps, first)
    inputs = input_columns(now, action)
    condition = codec.condition(torch.from_numpy(now.cells), inputs)
    cells, columns = torch.from_numpy(after.cells), torch.from_numpy(after.columns)
    choices, paid = (
        codec.encode(condition, inputs, after)[0],
        codec.encode_payoff(inputs, columns, torch.from_numpy(payoff)),
    )
    trained, held_out = _counts(
        held_out_rows(data, codec, online=online)[source], inverse, _rare(choices, inverse) | _rare(paid, inverse)
    )
    # Weighing a condition by the root of its count leaves its distribution alone, and gives rare ones their turn.
    situation = batches.distinct((now.cells, inputs.numpy()))[1]
    weight = trained / np.sqrt(np.bincount(situation, trained).clip(1))[situation]
    if not codec.layout.lossless:
        weight *= _emphasis(condition.numbers[:, : inputs.shape[1]].numpy(), choices.reals.numpy(), source[first])
    if online:
        weight *= 1 + _RECENCY * (source[first] / len(data)) ** 4
    weights = torch.tensor(weight), torch.tensor(held_out)
    seen = codec.payoff_condition(condition, choices, cells, columns)
    examples = (Examples(rows, *weights, len(data)) for rows in ((condition, choices), (seen, paid)))
    return TrainingData(next(examples), next(examples), inputs, source[first])


def pixel_examples(data: Transitions, codec: TransitionCodec, frames: int) -> Examples:
    """The paper draws plain batches of the frames as they are."""
    steps = data.obs, data.action, data.next_obs
    first, inverse = batches.distinct(steps)
    counts = _counts(held_out_rows(data, codec), inverse, np.zeros(len(first), bool))
    rows = pixel_batch(*batches.take(steps, first), data.action_space, frames)
    return Examples(rows, torch.tensor(counts[0]), torch.tensor(counts[1]), len(data), all_at_once=False)


def held_out_rows(data: Transitions, codec: TransitionCodec, *, online: bool = False) -> np.ndarray:
    """The rows that choose among a run's weights.

    The draw is the same in every fit, so that a continued model is not judged on rows that it has trained on.
    """
    rng, share = np.random.default_rng(0), min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(data))
    if len(data) < _LEAST_ROWS_TO_HOLD_OUT:
        return np.zeros(len(data), bool)
    if any(codec.layout.parts) or (len(codec.nominal) > _FEW_INPUTS and not online):
        return data.held_out_rows(share, rng)  # with many inputs, a network can tell an episode by its other rows
    return rng.random(len(data)) < share  # a whole episode may be the only visit to a region


def _emphasis(conditions: np.ndarray, reals: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Give half of all weight to conditions by how much their neighbours' outcomes vary.

    In footage, the few frames at which paths part hold all of the randomness. A row's own outcome is left out,
    so its weight says nothing about that outcome and no odds are bent.
    """
    _, first, row_of = np.unique(source, return_index=True, return_inverse=True)
    if len(first) <= _NEIGHBOURS:
        return np.ones(len(source))
    neighbours = np.asarray(KDTree(conditions[first]).query(conditions[first], _NEIGHBOURS + 1)[1])[:, 1:]
    variance = reals[first][neighbours].var(axis=1).sum(axis=1) + 1e-12
    emphasis: np.ndarray = (1 + variance / variance.mean())[row_of] / 2
    return emphasis


def _rare(choices: OutcomeChoices, inverse: np.ndarray) -> np.ndarray:
    """Which distinct rows make a rarely seen choice."""
    repeats, rare = np.bincount(inverse), np.zeros(len(choices.reals), bool)
    picks = [choices.moves.amax(dim=1)] if choices.moves.shape[1] else []
    for pick in (*picks, *choices.picks):
        rare |= np.bincount(pick.numpy(), repeats)[pick.numpy()] < _RARE
    return rare


def _counts(held: np.ndarray, inverse: np.ndarray, rare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often each distinct row occurs in training and held out. Too little data serves as both."""
    total, held_out = np.bincount(inverse).astype(np.float64), np.bincount(inverse, held) * ~rare
    return (total - held_out, held_out) if 0 < held_out.sum() < len(held) / 2 else (total, total)
