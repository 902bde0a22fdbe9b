"""What SGAN and GP-WGAN share, which is everything but the critic's loss."""

from abc import abstractmethod
from functools import partial

from worldmodels.families import paper
from worldmodels.families.neural import NeuralFamily, ObjectiveContext
from worldmodels.families.objectives import Adversarial
from worldmodels.nets.critic import Critic, generate
from worldmodels.nets.generator import Generator
from worldmodels.nets.losses import CriticLoss
from worldmodels.nets.paper import PaperCritic, PaperGenerator
from worldmodels.training.optimiser import NO_MOMENTUM, Optimiser


class AdversarialFamily(NeuralFamily):
    components = 8
    # A critic has to learn before its generator can, and the held-out energy score barely sees narrow modes.
    effort, least_share = 1.25, 0.6
    draws_along_segments = False  # under the paper's recipe: T points for each pair, and not one

    @abstractmethod
    def critic_loss(self, penalty: float) -> CriticLoss:
        """`penalty` is the recipe's weight for a gradient penalty, where the loss has one."""

    def objective(self, generator: Generator, context: ObjectiveContext) -> Adversarial:
        critic, rate = Critic(generator, context.rng).to(context.device), context.learning_rate(times_width=0.1)
        optimiser = partial(Optimiser, betas=NO_MOMENTUM, shrinkage=context.shrinkage)
        return Adversarial(
            optimisers=[optimiser(generator, rate), optimiser(critic, 4 * rate)],
            generate=partial(generate, rng=context.rng, branches=context.options.branches, noisy=True),
            critic_loss=self.critic_loss(1.0),
            rng=context.rng,
            entropy_bonus=0.03,
            rare_boost=0.5,
        )

    def paper_objective(self, generator: PaperGenerator, context: ObjectiveContext) -> Adversarial:
        config, critic = generator.config, PaperCritic(generator.config, context.rng).to(context.device)
        return Adversarial(
            optimisers=[paper.optimiser(network, context.options) for network in (generator, critic)],
            generate=partial(PaperGenerator.generate, rng=context.rng, noisy=True),
            critic_loss=self.critic_loss(paper.PICTURE_PENALTY if config.channels else paper.VECTOR_PENALTY),
            rng=context.rng,
            batches_a_step=paper.CRITIC_STEPS,
            delta=config.delta if self.draws_along_segments else None,
        )
