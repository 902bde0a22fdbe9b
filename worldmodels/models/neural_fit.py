"""Fitting a neural family: encode the data, hold some out, and train each network."""

from contextlib import closing

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn

from worldmodels.data import batches
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.transitions import Transitions
from worldmodels.encoding.camera import CameraConfig
from worldmodels.encoding.encoding import Choices, Encoding, Steps
from worldmodels.encoding.interruption import Interruption
from worldmodels.encoding.layout import Layout
from worldmodels.models.neural import Architecture, Networks, Neural
from worldmodels.models.paper import Pixels
from worldmodels.models.recipes import MANY_REALS, NeuralConfig, Run, train_head, train_member
from worldmodels.models.remembered import few_situations
from worldmodels.models.training import Examples, one_thread

_HELD_OUT_SHARE, _MOST_HELD_OUT, _LEAST_ROWS_TO_HOLD_OUT = 0.1, 4000, 50
_FEW_INPUTS = 12
_JITTERED_ROWS, _NEIGHBOURS = 100_000, 24
_RARE = 30  # an outcome seen less often than this is never held out, lest the network never see it


def fit_neural(
    data: Transitions,
    family: str,
    config: NeuralConfig,
    *,
    seed: int | None,
    device: torch.device,
    progress: bool,
    previous: Neural | None,
) -> Neural:
    """On Ctrl-C, the exception carries the dynamics so far as `partial`."""
    init_seed, data_seed, train_seed, camera_seed = spawn_seeds(seed, 4)
    with one_thread(), seeded_globals(init_seed), torch.enable_grad(), closing(Interruption()) as interruption:
        camera = CameraConfig(config.latents, config.autoencoder_steps, camera_seed, progress, interruption)
        layout = Layout.fit(data, previous.encoding.layout if previous else None, camera)
        source, steps = _training_steps(data, layout, np.random.default_rng(data_seed))
        # What was built on a half-trained autoencoder means nothing once that has moved on.
        kept = None if previous is None or previous.encoding.layout.was_interrupted else previous
        encoding = Encoding.fit(steps, layout, data.action_space, kept.encoding if kept else None)
        architecture = _architecture(data, family, encoding, config, previous)
        networks = Networks(encoding, architecture)
        if kept:
            _inherit(networks, kept.networks)
        networks.to(device)

        head_examples, examples, rows = _all_examples(data, source, steps, encoding, architecture.pixels)
        finite = not len(encoding.changes.free) and not len(encoding.payoffs.free) and not architecture.pixels

        def finished() -> Neural:
            weights = {name: tensor.cpu().numpy() for name, tensor in networks.state_dict().items()}
            return Neural(family, encoding, architecture, weights, few_situations(data, rows) if finite else None)

        run = Run(config, torch.Generator(device).manual_seed(train_seed), progress)
        try:
            interruption.close()
            if interruption.requested:
                raise KeyboardInterrupt
            train_head(networks.head, head_examples.to(device), run)
            for member in networks.members:
                train_member(member, family, encoding, examples.to(device), run)
        except KeyboardInterrupt as interrupt:
            interrupt.partial = finished()  # type: ignore[attr-defined]
            raise
        return finished()


def _training_steps(data: Transitions, layout: Layout, rng: np.random.Generator) -> tuple[np.ndarray, Steps]:
    """The steps to train on, and the row of `data` behind each.

    A rollout reads its own imperfect camera frames, so the networks meet each real one several times with errors.
    """
    source, steps = np.arange(len(data)), Steps.read(data, layout)
    if layout.lossless:
        return source, steps
    source = source.repeat(_JITTERED_ROWS // len(data) + 1)
    steps = steps.take(source)
    return source, steps._replace(now=layout.jittered(steps.now, rng))


def _all_examples(
    data: Transitions,
    source: np.ndarray,
    steps: Steps,
    encoding: Encoding,
    pixels: Pixels | None,
) -> tuple[Examples, Examples, np.ndarray]:
    """The distinct steps as the head sees them, as the generators do, and as rows of `data`."""
    first, inverse = batches.distinct(steps)
    now, action, after, payoff = steps.take(first)
    inputs = encoding.inputs(now, action)
    condition = encoding.condition(torch.from_numpy(now.cells), inputs)
    choices, paid = encoding.choices(now, inputs, after)[0], encoding.payoff_choices(torch.from_numpy(payoff))
    reached = torch.from_numpy(after.cells), torch.from_numpy(after.columns)
    rare = _rare(choices, inverse) | _rare(paid, inverse)
    trained, held_out = _counts(_held_out(data, encoding)[source], inverse, rare)
    # Weighing a condition by the root of its count leaves its distribution alone, and gives rare ones their turn.
    situation = batches.distinct((now.cells, inputs.numpy()))[1]
    weight = trained / np.sqrt(np.bincount(situation, trained).clip(1))[situation]
    if not encoding.layout.lossless:
        weight *= _emphasis(condition.numbers[:, : inputs.shape[1]].numpy(), choices.reals.numpy(), source[first])
    weights = torch.tensor(weight), torch.tensor(held_out)
    head = Examples((encoding.payoff_condition(condition, inputs, choices, *reached), paid), *weights, len(data))
    if pixels is None:
        return head, Examples((condition, choices), *weights, len(data)), source[first]
    # The paper draws plain batches of the frames as they are.
    rows, row_of = np.unique(source[first], return_inverse=True)
    frames = pixels.rows(*batches.take((data.obs, data.action, data.next_obs), rows))
    counts = torch.tensor(np.bincount(row_of, trained)), torch.tensor(np.bincount(row_of, held_out))
    return head, Examples(frames, *counts, len(data), all_at_once=False), rows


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


def _architecture(
    data: Transitions, family: str, encoding: Encoding, config: NeuralConfig, previous: Neural | None
) -> Architecture:
    if previous:
        return previous.architecture
    if config.recipe == "paper" and family == "density":
        raise ValueError(
            "The paper has no density model. Leave recipe out, or fit 'sgan', 'gp-wgan' or 'deterministic'."
        )
    return Architecture(
        width=config.width or (128 if len(encoding.changes.free) > MANY_REALS else 64),
        depth=config.depth,
        components=1 if family == "deterministic" else config.components or (5 if family == "density" else 8),
        members=config.members,
        pixels=Pixels.fit(data, encoding.layout) if config.recipe == "paper" else None,
    )


def _inherit(networks: nn.Module, old: nn.Module) -> None:
    """Copy what the old weights cover. Vocabularies only grow at their end, so the overlap keeps its meaning."""
    weights = old.state_dict()
    for name, tensor in networks.state_dict().items():
        if name in weights:
            overlap = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, weights[name].shape, strict=True))
            tensor[overlap] = weights[name][overlap]


def _rare(choices: Choices, inverse: np.ndarray) -> np.ndarray:
    """Which distinct rows make a rarely seen choice."""
    repeats, rare = np.bincount(inverse), np.zeros(len(choices.reals), bool)
    picks = [choices.moves.amax(dim=1)] if choices.moves.shape[1] else []
    for pick in (*picks, *choices.picks):
        rare |= np.bincount(pick.numpy(), repeats)[pick.numpy()] < _RARE
    return rare


def _held_out(data: Transitions, encoding: Encoding) -> np.ndarray:
    """The rows that choose among checkpoints.

    The draw is the same in every fit, so that a continued model is not judged on rows that it has trained on.
    """
    rng, share = np.random.default_rng(0), min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(data))
    if len(data) < _LEAST_ROWS_TO_HOLD_OUT:
        return np.zeros(len(data), bool)
    if any(encoding.layout.parts) or len(encoding.nominal) > _FEW_INPUTS:
        return data.held_out_rows(share, rng)  # with many inputs, a network can tell an episode by its other rows
    return rng.random(len(data)) < share  # a whole episode may be the only visit to a region


def _counts(held: np.ndarray, inverse: np.ndarray, rare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often each distinct row occurs in training and held out. Too little data serves as both."""
    total, held_out = np.bincount(inverse).astype(np.float64), np.bincount(inverse, held) * ~rare
    return (total - held_out, held_out) if 0 < held_out.sum() < len(held) / 2 else (total, total)
