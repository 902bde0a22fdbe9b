"""The deterministic family: the generator with no noise, trained by squared error."""

from functools import partial

from worldmodels.families import paper
from worldmodels.families.neural import NeuralFamily, ObjectiveContext
from worldmodels.families.objectives import SquaredError
from worldmodels.nets.critic import generate
from worldmodels.nets.generator import Generator
from worldmodels.nets.paper import PaperGenerator
from worldmodels.training.optimiser import MOMENTUM, Optimiser


class Deterministic(NeuralFamily):
    name = "deterministic"
    stochastic = False
    components = 1
    unused_options = ("components",)

    def objective(self, generator: Generator, context: ObjectiveContext) -> SquaredError:
        optimiser = Optimiser(generator, context.learning_rate(times_width=0.64), MOMENTUM, shrinkage=context.shrinkage)
        return SquaredError(
            [optimiser], partial(generate, rng=context.rng, branches=context.options.branches, noisy=False)
        )

    def paper_objective(self, generator: PaperGenerator, context: ObjectiveContext) -> SquaredError:
        outcomes = partial(PaperGenerator.generate, rng=context.rng, noisy=False)
        return SquaredError([paper.optimiser(generator, context.options)], outcomes)
