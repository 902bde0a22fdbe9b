"""A head start for networks that are trained by likelihood."""

import torch
from torch.nn import functional as F

from worldmodels.nets.generator import Generator
from worldmodels.training.examples import Examples, take

_SAMPLE = 50_000


@torch.no_grad()
def start_at_shares(generator: Generator, examples: Examples) -> None:
    """Start each option at its share of the data, so that a rare one is rare however soon training stops."""
    for name, pick in zip(generator.signature.options, examples.rows[1].picks, strict=True):
        if name not in generator.signature.ordered:
            bias = generator.get_parameter(f"option_logits.{name}.bias")
            bias[:] = (pick.bincount(minlength=len(bias)) + 0.5).log()


@torch.no_grad()
def start_simple(generator: Generator, examples: Examples) -> None:
    """Start each option at its share of the data, and fix the linear part of the reals by least squares.

    That carries much further past the data than what a network settles on, and holds if training must stop early.
    A continued model adds the linear part of what it now gets wrong. A network with no reals is left as it is.
    """
    if generator.mixture is None:
        return
    linear, rows = generator.mixture.linear.requires_grad_(False), examples.train.nonzero()[:, 0]
    condition, choices = take(examples.rows, rows[:: len(rows) // _SAMPLE + 1])
    errors = choices.reals
    if is_continued := bool(linear.weight.any()):
        errors = errors - generator.mean_reals(condition, choices)
    inputs, errors = F.pad(condition.numbers, (0, 1), value=1.0).double(), errors.double()
    solver = torch.linalg.solve(inputs.T @ inputs + 1e-3 * len(inputs) * torch.eye(inputs.shape[1]), inputs.T)
    slopes, present = solver @ errors, generator.real_mask(choices.picks) > 0
    for _ in range(0 if present.all() else 10):  # where an exact option took a real's place, let the fit stand in
        slopes = solver @ torch.where(present, errors, inputs @ slopes)
    linear.weight += slopes[:-1].T
    if not is_continued:
        start_at_shares(generator, examples)
