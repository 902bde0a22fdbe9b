"""The density family: the generator, trained by likelihood."""

import torch
from torch.nn import functional as F

from worldmodels.families.neural import NeuralFamily, Setting
from worldmodels.families.objectives import Likelihood
from worldmodels.nets.generator import Generator
from worldmodels.training.examples import Examples, take
from worldmodels.training.optimiser import MOMENTUM, Optimiser

_SAMPLE = 50_000


class Density(NeuralFamily):
    name = "density"
    has_likelihood = True
    unused_options = ("branches",)

    def prepare(self, generator: Generator, examples: Examples) -> None:
        """Start each option at its share of the data, and fix the linear part of the reals by least squares.

        That carries much further past the data than what a network settles on, and holds if training must stop early.
        """
        if generator.mixture is None:
            return
        linear = generator.mixture.linear.requires_grad_(False)
        if linear.weight.any():  # a continued model has its own
            return
        rows = examples.train.nonzero()[:, 0]
        condition, choices = take(examples.rows, rows[:: len(rows) // _SAMPLE + 1])
        inputs, reals = F.pad(condition.numbers, (0, 1), value=1.0).double(), choices.reals.double()
        solver = torch.linalg.solve(inputs.T @ inputs + 1e-3 * len(inputs) * torch.eye(inputs.shape[1]), inputs.T)
        slopes, present = solver @ reals, generator.real_mask(choices.picks) > 0
        for _ in range(0 if present.all() else 10):  # where an exact option took a real's place, let the fit stand in
            slopes = solver @ torch.where(present, reals, inputs @ slopes)
        with torch.no_grad():
            linear.weight[:] = slopes[:-1].T
            for name, pick in zip(generator.signature.options, choices.picks, strict=True):
                bias = generator.get_parameter(f"option_logits.{name}.bias")
                bias[:] = (pick.bincount(minlength=len(bias)) + 0.5).log()

    def objective(self, generator: Generator, setting: Setting) -> Likelihood:
        return Likelihood([Optimiser(generator, setting.rate(0.64), MOMENTUM, shrinkage=setting.shrinkage)])
