"""Fitting a neural family: its options, the defaults that follow from the data, and the training runs."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.transitions import Transitions
from worldmodels.encoding.camera import CameraConfig
from worldmodels.encoding.encoding import Choices, Condition, Encoding
from worldmodels.encoding.layout import Layout
from worldmodels.models import losses
from worldmodels.models.critic import Critic, propose
from worldmodels.models.generator import Generator
from worldmodels.models.neural import Architecture, Networks, Neural
from worldmodels.models.objectives import Adversarial, Likelihood, SquaredError
from worldmodels.models.paper import PaperCritic, Pixels
from worldmodels.models.training import Descent, Examples, Objective, map_tensors, one_thread, take, train
import os
def K(name, default): return type(default)(os.environ.get(name, default))

_HELD_OUT_SHARE, _MOST_HELD_OUT, _LEAST_ROWS_TO_HOLD_OUT = 0.1, 4000, 200
_RARE = 30  # an outcome seen less often than this is never held out, lest the network never see it
_WHOLE_BATCH = 1024


@dataclass(frozen=True, kw_only=True)
class NeuralConfig:
    """The options of the neural families. None means "choose from the data"."""

    steps: int | None = None  # generator updates
    batch_size: int | None = None
    learning_rate: float | None = None
    width: int | None = None
    depth: int = 3
    components: int | None = None  # Gaussians in the mixture over real columns
    members: int = 1  # networks in the ensemble
    branches: int = 8  # outcomes of each condition that a critic judges
    recipe: Literal["fast", "paper"] = "fast"
    latents: int = 8  # numbers that stand for one camera frame
    autoencoder_steps: int = 2500

    def __post_init__(self) -> None:
        if self.recipe not in ("fast", "paper"):
            raise ValueError(f"recipe must be 'fast' or 'paper', got {self.recipe!r}.")
        for name, value in dataclasses.asdict(self).items():
            kind = (int, float) if name == "learning_rate" else (int, np.integer)
            if name != "recipe" and value is not None and not (isinstance(value, kind) and value > 0):
                raise ValueError(f"{name} must be a positive {kind[0 if len(name) < 13 else 0].__name__}, got {value!r}.")


class _Run(NamedTuple):
    """What every training run of one fit shares."""

    config: NeuralConfig
    rng: torch.Generator
    progress: bool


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
    init_seed, split_seed, train_seed, camera_seed = spawn_seeds(seed, 4)
    with one_thread(), seeded_globals(init_seed), torch.enable_grad():
        camera = CameraConfig(seed=camera_seed, progress=progress)
        layout = Layout.fit(data, previous.encoding.layout if previous else None, camera)
        now, after = layout.read(data.obs), layout.read(data.next_obs)
        encoding = Encoding.fit(data, layout, now, after, previous.encoding if previous else None)
        architecture = _architecture(data, family, encoding, config, previous)
        networks = Networks(encoding, architecture)
        if previous:
            _inherit(networks, previous.networks)
        networks.to(device)

        first, inverse = batches.distinct((now[:3], data.action, after[:2], data.reward, data.terminated))
        now, after = now.take(first), after.take(first)
        inputs = encoding.inputs(now, batches.take(data.action, first))
        condition, choices = encoding.condition(now.cells, inputs), encoding.choices(now, after)[0]
        payoff = (
            encoding.payoff_condition(condition, inputs, choices, *map(torch.from_numpy, after[:2])),
            encoding.payoff_choices(data.terminated[first], data.reward[first])[0],
        )
        counts = _counts(data, inverse, _rare(choices, inverse) | _rare(payoff[1], inverse), split_seed)
        situation = batches.distinct((now.cells, inputs.numpy()))[1]
        steps: Any = (condition, choices)
        if architecture.pixels:
            steps = architecture.pixels.rows(*batches.take((data.obs, data.action, data.next_obs), first))
            situation = np.zeros_like(situation)  # the paper weighs all rows alike

        run = _Run(config, torch.Generator(device).manual_seed(train_seed), progress)
        try:
            _train_head(networks.head, _examples(payoff, counts, situation, device), run)
            for member in networks.members:
                _train_member(member, family, encoding, _examples(steps, counts, situation, device), run)
        except KeyboardInterrupt as interrupt:
            interrupt.partial = _finished(family, encoding, architecture, networks)  # type: ignore[attr-defined]
            raise
        return _finished(family, encoding, architecture, networks)


def _architecture(
    data: Transitions, family: str, encoding: Encoding, config: NeuralConfig, previous: Neural | None
) -> Architecture:
    if previous:
        return previous.architecture
    if config.recipe == "paper" and family == "density":
        raise ValueError("The paper has no density model. Leave recipe out, or fit 'sgan', 'gp-wgan' or 'deterministic'.")
    return Architecture(
        width=config.width or (128 if len(encoding.changes.free) > 6 else K("W", 64)),
        depth=config.depth,
        components=1 if family == "deterministic" else config.components or K("M", 5),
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


def _finished(family: str, encoding: Encoding, architecture: Architecture, networks: Networks) -> Neural:
    weights = {name: tensor.cpu().numpy() for name, tensor in networks.state_dict().items()}
    return Neural(family, encoding, architecture, weights)


def _rare(choices: Choices, inverse: np.ndarray) -> np.ndarray:
    """Which distinct rows make a rarely seen choice."""
    repeats, rare = np.bincount(inverse), np.zeros(len(choices.reals), bool)
    picks = [choices.moves.amax(dim=1)] if choices.moves.shape[1] else []
    for pick in (*picks, *choices.picks):
        rare |= np.bincount(pick.numpy(), repeats)[pick.numpy()] < _RARE
    return rare


def _counts(data: Transitions, inverse: np.ndarray, rare: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """How often each distinct row occurs in training and held out. Too little data serves as both."""
    total = np.bincount(inverse).astype(np.float64)
    if len(data) >= _LEAST_ROWS_TO_HOLD_OUT:
        held = data.held_out_rows(min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(data)), np.random.default_rng(seed))
        held_out = np.bincount(inverse, held) * ~rare
        if 0 < held_out.sum() < len(data) / 2:
            return total - held_out, held_out
    return total, total


def _examples(rows: Any, counts: tuple[np.ndarray, np.ndarray], situation: np.ndarray, device: torch.device) -> Examples:
    # Weighing a condition by the root of its count leaves its distribution alone, and gives rare ones their turn.
    weight = counts[0] / np.sqrt(np.bincount(situation, counts[0]).clip(1))[situation]
    tensors = map_tensors(lambda tensor: tensor.to(device), (rows, torch.tensor(weight), torch.tensor(counts[1])))
    return Examples(*tensors, count=int(counts[0].sum()))


def _pull(examples: Examples, batch_size: int) -> float:
    return min(K("PMAX", 0.25), K("PULL", 1.5) * (min(batch_size, len(examples.train)) / examples.count) ** 0.5)


def _has_choices(generator: Generator) -> bool:
    return bool(generator.heads or generator.reals or (generator.grid is not None and len(generator.grid.written) > 1))


def _train_head(head: Generator, examples: Examples, run: _Run) -> None:
    if _has_choices(head):
        whole = len(examples.train) <= _WHOLE_BATCH
        batch_size = _WHOLE_BATCH if whole else 512
        steps = min(run.config.steps or 10**9, K("HSTEPS", 2500 if head.reals or not whole else 600))
        descent = Descent(head, 1e-2, (0.9, 0.99), pull=_pull(examples, batch_size) * K("HP", 0.3))
        label = "reward and termination" if run.progress else None
        train(head, Likelihood(head, descent), examples, steps=steps, batch_size=batch_size, rng=run.rng, label=label)


def _train_member(network: Any, family: str, encoding: Encoding, examples: Examples, run: _Run) -> None:
    config = run.config
    if isinstance(network, Generator):
        if not _has_choices(network):
            return
        objective, steps, batch_size = _fast_recipe(network, family, encoding, examples, run)
    else:
        objective, steps, batch_size = _paper_recipe(network, family, run)
    label = family if run.progress else None
    train(network, objective, examples, steps=steps, batch_size=batch_size, rng=run.rng, label=label)


def _fast_recipe(
    generator: Generator, family: str, encoding: Encoding, examples: Examples, run: _Run
) -> tuple[Objective, int, int]:
    config, rng = run.config, run.rng
    whole = len(examples.train) <= _WHOLE_BATCH and not generator.reals
    busy = encoding.moves is not None and not encoding.moves.single
    batch_size = config.batch_size or (_WHOLE_BATCH if whole else K("B", 256))
    steps = config.steps or K("STEPS", 1000 if whole else 3000)
    pull = _pull(examples, batch_size)
    if family == "density":
        descent = Descent(generator, config.learning_rate or K("LR", 1e-2), (0.9, 0.99), pull=pull)
        return Likelihood(generator, descent), steps, batch_size

    def proposal(network: Generator, rows: tuple[Condition, Choices]) -> Any:
        return propose(network, *rows, rng, branches=config.branches, noisy=family != "deterministic")

    if family == "deterministic":
        descent = Descent(generator, config.learning_rate or 1e-2, (0.9, 0.99), pull=pull)
        return SquaredError(generator, proposal, descent), steps, batch_size
    critic = Critic(encoding.signature, generator, generator.reader.numbers.out_features).to(rng.device)
    rate = config.learning_rate or K("LR", 2e-3)
    objective = Adversarial(
        generator=generator,
        critic=critic,
        propose=proposal,
        critic_loss=_critic_loss(family, penalty=K("GP", 1.0)),
        generator_descent=Descent(generator, rate, (K("B1", 0.0), 0.99), pull=pull * K("GPULL", 1.0)),
        critic_descent=Descent(critic, K("CLR", 3.0) * rate, (K("CB1", 0.0), 0.99), pull=pull * K("CPULL", 1.0)),
        rng=rng,
        entropy=K("ENT", 0.03),
        boost=K("BOOST", 0.5),
    )
    return objective, steps, batch_size


def _paper_recipe(generator: Any, family: str, run: _Run) -> tuple[Objective, int, int]:
    config, pixels = run.config, generator.pixels
    descent = partial(Descent, rate=config.learning_rate or 1e-4, betas=(0.0, 0.9), decay=False)
    steps, batch_size = config.steps or 100_000, config.batch_size or 32

    def proposal(network: Any, rows: Any) -> Any:
        return network.propose(rows, run.rng, noisy=family != "deterministic")

    if family == "deterministic":
        return SquaredError(generator, proposal, descent(generator)), steps, batch_size
    critic = PaperCritic(pixels).to(run.rng.device)
    objective = Adversarial(
        generator=generator,
        critic=critic,
        propose=proposal,
        critic_loss=_critic_loss(family, penalty=10.0 if pixels.is_picture else 5.0),
        generator_descent=descent(generator),
        critic_descent=descent(critic),
        rng=run.rng,
        critic_steps=5,
        delta=pixels.delta if family == "sgan" else None,
    )
    return objective, steps * objective.critic_steps, batch_size


def _critic_loss(family: str, *, penalty: float) -> losses.CriticLoss:
    return losses.sgan_critic_loss if family == "sgan" else partial(losses.gp_wgan_critic_loss, penalty=penalty)
