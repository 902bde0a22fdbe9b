"""The options of the neural families, and the training settings that follow from the data."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch.nn import functional as F

from worldmodels.encoding.encoding import Choices, Condition, Encoding
from worldmodels.models import losses
from worldmodels.models.critic import Critic, Proposal, propose
from worldmodels.models.generator import Generator
from worldmodels.models.objectives import Adversarial, Likelihood, SquaredError
from worldmodels.models.paper import PaperCritic, PaperGenerator, PixelRows
from worldmodels.models.training import Descent, Examples, Objective, take, train

_WHOLE_BATCH = 1024  # data with no more distinct rows than this is trained on all at once
_SITES_A_BATCH = 4096
MANY_REALS = 6
_MOMENTUM, _NO_MOMENTUM = (0.9, 0.99), (0.0, 0.99)


@dataclass(frozen=True, kw_only=True)
class NeuralConfig:
    """The keyword options of `fit`. None means "choose from the data"."""

    steps: int | None = None  # generator updates
    batch_size: int | None = None
    learning_rate: float | None = None
    width: int | None = None
    depth: int = 3
    components: int | None = None  # Gaussians in the mixture over real columns
    members: int = 1  # networks in the ensemble
    branches: int = 8  # outcomes of each condition that a critic judges
    recipe: Literal["fast", "paper"] = "fast"
    latents: int = 15  # the most numbers that may stand for one camera frame
    autoencoder_steps: int = 3000

    def __post_init__(self) -> None:
        if self.recipe not in ("fast", "paper"):
            raise ValueError(f"recipe must be 'fast' or 'paper', got {self.recipe!r}.")
        for name, value in dataclasses.asdict(self).items():
            kind, noun = (int | float, "number") if name == "learning_rate" else (int | np.integer, "whole number")
            if name != "recipe" and value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive {noun}, got {value!r}.")


class Run(NamedTuple):
    """What every training run of one fit shares."""

    config: NeuralConfig
    rng: torch.Generator
    progress: bool


class Plan(NamedTuple):
    objective: Objective
    steps: int
    batch_size: int


def train_head(head: Generator, examples: Examples, run: Run) -> None:
    if head.has_choices:
        whole = len(examples.train) <= _WHOLE_BATCH
        steps, batch_size = (
            600 if whole and not head.reals else 1500 + 1000 * head.reals,
            _WHOLE_BATCH if whole else 512,
        )
        # Ends and rewards hang on rare events, so their inputs need less evidence than the dynamics' do.
        descent = Descent(head, 1e-2, _MOMENTUM, pull=0.3 * _pull(examples, batch_size))
        plan = Plan(Likelihood(head, descent), min(steps, run.config.steps or steps), batch_size)
        _train(head, plan, examples, run, "reward and termination")


def train_member(network: Any, family: str, encoding: Encoding, examples: Examples, run: Run) -> None:
    if isinstance(network, PaperGenerator):
        _train(network, _paper_plan(network, family, run), examples, run, family)
    elif network.has_choices:
        _train(network, _fast_plan(network, family, encoding, examples, run), examples, run, family)


def _train(network: torch.nn.Module, plan: Plan, examples: Examples, run: Run, label: str) -> None:
    objective, steps, batch_size = plan
    shown = label if run.progress else None
    train(network, objective, examples, steps=steps, batch_size=batch_size, rng=run.rng, label=shown)


def _pull(examples: Examples, batch_size: int) -> float:
    """Twice the size of the steps that the data's own noise would cause; see `Descent`."""
    return min(0.25, 2 * math.sqrt(min(batch_size, len(examples.train)) / examples.count))


def _schedule(generator: Generator, family: str, encoding: Encoding, examples: Examples) -> tuple[int, int]:
    """Steps and batch size: short for a table of few rows, long where rules must be found among many cells."""
    adversarial = family in ("sgan", "gp-wgan")
    sites = 1 if generator.grid is None else generator.grid.finder(examples.rows[0].cells[:256]).cells.shape[1]
    if len(examples.train) * sites <= 4 * _WHOLE_BATCH and len(examples.train) <= _WHOLE_BATCH and not generator.reals:
        return 2000 if adversarial else 1000, _WHOLE_BATCH
    if not encoding.layout.lossless:  # a pass is many steps long, and every one has to be right
        return min(1000 + examples.count, 8000 if adversarial else 15_000), 256
    hard = sites > 4 or generator.reals > (0 if adversarial else MANY_REALS)
    return 5000 if hard else 3000, min(256, max(32, _SITES_A_BATCH // sites))


def _fast_plan(generator: Generator, family: str, encoding: Encoding, examples: Examples, run: Run) -> Plan:
    config, (steps, batch_size) = run.config, _schedule(generator, family, encoding, examples)
    steps, batch_size = config.steps or steps, config.batch_size or batch_size
    pull = _pull(examples, batch_size)

    def proposal(network: Generator, rows: tuple[Condition, Choices]) -> Proposal:
        return propose(network, *rows, run.rng, branches=config.branches, noisy=family != "deterministic")

    if family == "density" and generator.reals:
        _start_simple(generator, examples)
    if family in ("density", "deterministic"):
        descent = Descent(generator, config.learning_rate or 0.64 / generator.width, _MOMENTUM, pull=pull)
        objective = (
            Likelihood(generator, descent) if family == "density" else SquaredError(generator, proposal, descent)
        )
        return Plan(objective, steps, batch_size)
    critic = Critic(encoding.signature, generator, generator.width).to(run.rng.device)
    rate = config.learning_rate or 0.1 / generator.width
    adversarial = Adversarial(
        generator=generator,
        critic=critic,
        propose=proposal,
        critic_loss=_critic_loss(family, penalty=1.0),
        generator_descent=Descent(generator, rate, _NO_MOMENTUM, pull=pull),
        critic_descent=Descent(critic, 4 * rate, _NO_MOMENTUM, pull=pull),
        rng=run.rng,
        entropy=0.03,
        boost=0.5,
    )
    return Plan(adversarial, steps, batch_size)


def _start_simple(generator: Generator, examples: Examples) -> None:
    """Start each option at its share of the data, and fix the linear part of the reals by least squares.

    That carries much further past the data than what a network settles on, and holds if training must stop early.
    """
    if not generator.shortcut.weight.any():  # a continued model has its own
        rows = examples.train.nonzero()[:, 0]
        condition, choices = take(examples.rows, rows[:: len(rows) // 50_000 + 1])
        inputs, reals = F.pad(condition.numbers, (0, 1), value=1.0).double(), choices.reals.double()
        ridge = 1e-3 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
        solver = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T)
        slopes, present = solver @ reals, generator.changes.masked(torch.ones_like(reals), choices.picks) > 0
        for _ in range(0 if present.all() else 10):  # where a set value took a real's place, let the fit stand in
            slopes = solver @ torch.where(present, reals, inputs @ slopes)
        with torch.no_grad():
            generator.shortcut.weight[:] = slopes[:-1].T
            for head, pick in zip(cast(list[torch.nn.Linear], generator.heads), choices.picks, strict=True):
                head.bias[:] = (pick.bincount(minlength=len(head.bias)) + 0.5).log()
    generator.shortcut.requires_grad_(False)


def _paper_plan(generator: PaperGenerator, family: str, run: Run) -> Plan:
    config, pixels = run.config, generator.pixels
    descent = partial(Descent, rate=config.learning_rate or 1e-4, betas=(0.0, 0.9), decay=False)
    steps, batch_size = config.steps or 100_000, config.batch_size or 32

    def proposal(network: PaperGenerator, rows: PixelRows) -> Proposal:
        return network.propose(rows, run.rng, noisy=family != "deterministic")

    if family == "deterministic":
        return Plan(SquaredError(generator, proposal, descent(generator)), steps, batch_size)
    critic = PaperCritic(pixels).to(run.rng.device)
    adversarial = Adversarial(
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
    return Plan(adversarial, steps * adversarial.critic_steps, batch_size)


def _critic_loss(family: str, *, penalty: float) -> losses.CriticLoss:
    return losses.sgan_critic_loss if family == "sgan" else partial(losses.gp_wgan_critic_loss, penalty=penalty)
