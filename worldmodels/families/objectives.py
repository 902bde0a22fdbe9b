"""What a neural family minimises. The generator, the data and the loop are the same for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldmodels.nets import losses
from worldmodels.nets.critic import GeneratedOutcomes
from worldmodels.nets.samplers import priority_sample
from worldmodels.training.examples import take
from worldmodels.training.optimiser import Optimiser

Generate = Callable[[Any, Any], GeneratedOutcomes]  # (network, rows)
_EARLY = 0.75  # the part of the schedule over which rare branches are helped


@dataclass(frozen=True)
class Likelihood:
    optimisers: Sequence[Optimiser]

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        network: Any = self.optimisers[0].network
        self.optimisers[0].step(-network.log_prob(*rows, tempered=True) @ weight, progress)

    def score(self, network: Any, rows: Any) -> Tensor:
        return -network.log_prob(*rows)


@dataclass(frozen=True)
class SquaredError:
    optimisers: Sequence[Optimiser]
    generate: Generate

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        self.optimisers[0].step(self.score(self.optimisers[0].network, rows) @ weight, progress)

    def score(self, network: Any, rows: Any) -> Tensor:
        outcomes = self.generate(network, rows)
        return losses.squared_error(outcomes.points, outcomes.probabilities, outcomes.real)


@dataclass(frozen=True, kw_only=True)
class Adversarial:
    """SGAN or GP-WGAN, according to `critic_loss`."""

    optimisers: Sequence[Optimiser]  # the generator's and the critic's
    generate: Generate
    critic_loss: losses.CriticLoss
    rng: torch.Generator
    batches_a_step: int = 1  # the critic trains on each of them, and the generator on the last
    entropy_bonus: float = 0.0  # at the start; it keeps rare branches alive
    rare_boost: float = 0.0  # at the start, a branch's gradient goes with probability ** (1 - rare_boost)
    delta: float | None = None  # draw the paper's T points on each segment, this far apart, instead of one

    def step(self, rows: Any, weight: Tensor, progress: float) -> None:
        (generator, critic), count = self.optimisers, self.batches_a_step
        for index in range(count):
            part = slice(index, None, count)
            with torch.set_grad_enabled(index == count - 1):
                outcomes = self.generate(generator.network, rows if count == 1 else take(rows, part))
            self._train_critic(outcomes, count * weight[part], progress)
        probabilities, early = outcomes.probabilities, max(0.0, 1 - progress / _EARLY)
        owners = torch.arange(probabilities.numel(), device=weight.device) // probabilities.shape[1]
        scores = critic.network(outcomes.critic_inputs, owners)(outcomes.points.flatten(0, 1)).view_as(probabilities)
        boosted = probabilities * probabilities.detach().clamp_min(1e-6) ** (-self.rare_boost * early)
        loss = losses.generator_loss(scores, boosted / boosted.sum(dim=1, keepdim=True))
        loss = loss - self.entropy_bonus * (early * outcomes.entropy + early**4 * outcomes.log_barrier)
        generator.step(loss @ (count * weight[part]) + outcomes.penalty, progress)

    def score(self, network: Any, rows: Any) -> Tensor:
        first, second = self.generate(network, rows), self.generate(network, rows)
        return losses.energy_score(first[:2], second[:2], first.real)

    def _train_critic(self, outcomes: GeneratedOutcomes, weight: Tensor, progress: float) -> None:
        shares = (weight[:, None] * outcomes.probabilities.detach()).reshape(1, -1)
        (pairs,), (shares,) = priority_sample(shares, max(2 * len(weight), 1024), self.rng)
        owners = pairs // outcomes.probabilities.shape[1]
        real, fake = outcomes.real[owners], outcomes.points.detach().flatten(0, 1)[pairs]
        if self.delta is not None:
            length = (real - fake).norm(dim=1)
            drawn = torch.repeat_interleave((length / self.delta).long())
            if not len(drawn):
                return
            # T draws already count a pair by its length, so the loss's own factor is divided out.
            owners, real, fake, shares = owners[drawn], real[drawn], fake[drawn], (shares / length)[drawn]
        mix, critic = torch.rand(len(owners), generator=self.rng).to(real.device), self.optimisers[1]
        critic.step(self.critic_loss(critic.network(outcomes.critic_inputs, owners), real, fake, mix, shares), progress)
