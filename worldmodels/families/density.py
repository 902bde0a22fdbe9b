"""The density family: the generator, trained by likelihood."""

from worldmodels.families.linear_start import start_simple
from worldmodels.families.neural import NeuralFamily, ObjectiveContext
from worldmodels.families.objectives import Likelihood
from worldmodels.nets.generator import Generator
from worldmodels.training.examples import Examples
from worldmodels.training.optimiser import MOMENTUM, Optimiser


class Density(NeuralFamily):
    name = "density"
    has_likelihood = True
    unused_options = ("branches",)

    def prepare(self, generator: Generator, examples: Examples) -> None:
        start_simple(generator, examples)

    def objective(self, generator: Generator, context: ObjectiveContext) -> Likelihood:
        return Likelihood(
            [Optimiser(generator, context.learning_rate(times_width=0.64), MOMENTUM, shrinkage=context.shrinkage)]
        )
