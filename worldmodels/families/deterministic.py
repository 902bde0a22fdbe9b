"""The deterministic family: the generator with no noise, trained by squared error."""

from functools import partial

from worldmodels.families import paper
from worldmodels.families.neural import NeuralFamily, Setting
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

    def objective(self, generator: Generator, setting: Setting) -> SquaredError:
        optimiser = Optimiser(generator, setting.rate(0.64), MOMENTUM, shrinkage=setting.shrinkage)
        return SquaredError(
            [optimiser], partial(generate, rng=setting.rng, branches=setting.options.branches, noisy=False)
        )

    def paper_objective(self, generator: PaperGenerator, setting: Setting) -> SquaredError:
        outcomes = partial(PaperGenerator.generate, rng=setting.rng, noisy=False)
        return SquaredError([paper.optimiser(generator, setting.options)], outcomes)
