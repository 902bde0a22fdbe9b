"""What each neural family minimises. The networks, data and loop are the same for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from worldmodels.encoding.encoding import Choices, Condition
from worldmodels.models import losses
from worldmodels.models.choosers import thin
from worldmodels.models.critic import Proposal
from worldmodels.models.generator import Generator
from worldmodels.models.training import Descent

Propose = Callable[[Any, Any], Proposal]  # (network, rows)


def log_likelihood(generator: Generator, condition: Condition, choices: Choices, *, tempered: bool = False) -> Tensor:
    """The log-probability of each row's choices, with its reals in standardised units.

    `tempered` gives the form that is trained on, which has the same optimum.
    """
    context = generator.read(condition)
    log_prob, mixture, _ = generator.follow(context, generator.path_of(context, choices))
    if mixture is None:
        return log_prob
    score = losses.tempered_mixture_score if tempered else losses.mixture_log_density
    return log_prob + score(
        mixture.log_odds,
        *mixture.gaussians(),
        choices.reals,
        generator.changes.masked(torch.ones_like(choices.reals), choices.picks),
    )


@dataclass(frozen=True)
class Likelihood:
    generator: Generator
    descent: Descent

    def step(self, rows: tuple[Condition, Choices], weight: Tensor, progress: float) -> None:
        self.descent.step(-log_likelihood(self.generator, *rows, tempered=True) @ weight, progress)

    def score(self, network: Generator, rows: tuple[Condition, Choices]) -> Tensor:
        return -log_likelihood(network, *rows)


@dataclass(frozen=True)
class SquaredError:
    generator: nn.Module
    propose: Propose
    descent: Descent

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        self.descent.step(self.score(self.generator, rows) @ weight, progress)

    def score(self, network: nn.Module, rows: Any) -> Tensor:
        proposal = self.propose(network, rows)
        return losses.squared_error(proposal.points, proposal.odds, proposal.real)


@dataclass(kw_only=True)
class Adversarial:
    """SGAN or GP-WGAN, according to `critic_loss`."""

    generator: nn.Module
    critic: nn.Module
    propose: Propose
    critic_loss: losses.CriticLoss
    generator_descent: Descent
    critic_descent: Descent
    rng: torch.Generator
    critic_steps: int = 1  # batches that the critic sees for each that the generator does
    entropy: float = 0.0  # the starting weight of the bonuses that keep rare branches alive
    boost: float = 0.0  # at the start, a branch's gradient goes with odds ** (1 - boost), so rare ones get more
    delta: float | None = None  # draw the paper's T points on each segment, this far apart, instead of one
    steps_taken: int = 0

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        self.steps_taken += 1
        generator_moves = self.steps_taken % self.critic_steps == 0
        with torch.set_grad_enabled(generator_moves):
            proposal = self.propose(self.generator, rows)
        self._train_critic(proposal, weight, progress)
        if generator_moves:
            owners = torch.arange(len(weight), device=weight.device).repeat_interleave(proposal.odds.shape[1])
            scores = self.critic(proposal.view, owners)(proposal.points.flatten(0, 1)).view_as(proposal.odds)
            early = max(0.0, 1 - progress / 0.75)
            odds = proposal.odds * proposal.odds.detach().clamp_min(1e-6) ** (-self.boost * early)
            loss = losses.generator_loss(scores, odds / odds.sum(dim=1, keepdim=True))
            loss = (
                loss - self.entropy * (early * proposal.entropy + early**4 * proposal.barrier)
            ) @ weight + proposal.penalty
            self.generator_descent.step(loss, progress)

    def score(self, network: nn.Module, rows: Any) -> Tensor:
        first, second = self.propose(network, rows), self.propose(network, rows)
        return losses.branch_energy((first.points, first.odds), (second.points, second.odds), first.real)

    def _train_critic(self, proposal: Proposal, weight: Tensor, progress: float) -> None:
        shares = (weight[:, None] * proposal.odds.detach()).reshape(1, -1)
        (pairs,), (shares,) = thin(shares, max(2 * len(weight), 1024), self.rng)
        owners = pairs // proposal.odds.shape[1]
        real, fake = proposal.real[owners], proposal.points.detach().flatten(0, 1)[pairs]
        if self.delta is not None:
            length = (real - fake).norm(dim=1)
            drawn = torch.repeat_interleave((length / self.delta).long())
            if not len(drawn):
                return
            # T draws already count a pair by its length, so the loss's own factor is divided out.
            owners, real, fake, shares = owners[drawn], real[drawn], fake[drawn], (shares / length)[drawn]
        mix = torch.rand(len(owners), generator=self.rng, device=self.rng.device)
        self.critic_descent.step(
            self.critic_loss(self.critic(proposal.view, owners), real, fake, mix, shares), progress
        )
