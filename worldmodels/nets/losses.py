"""The losses, as pure functions. docs/method.md derives them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Normal

# Points [P, D] to scores [P], already conditioned on each pair's (obs, action).
CriticScore = Callable[[Tensor], Tensor]
CriticLoss = Callable[[CriticScore, Tensor, Tensor, Tensor, Tensor], Tensor]

_TINY, _JITTER = 1e-12, 1e-6


def sgan_critic_loss(critic: CriticScore, real: Tensor, fake: Tensor, mix: Tensor, weight: Tensor) -> Tensor:
    """Mean of |grad critic(x) - (real - fake) / |real - fake||^2 along the segments (Song et al. 2017).

    real, fake: [P, D]. mix: [P] in [0, 1]; 0 picks fake. weight: [P], each pair's share of the data.
    A pair also counts in proportion to its length, as the paper's T draws make it; equal pairs drop out.
    """
    length = (real - fake).norm(dim=1)
    direction = (real - fake) / length.clamp_min(_TINY)[:, None]
    return _mean((_slope(critic, real, fake, mix) - direction).square().sum(dim=1), weight * length)


def gp_wgan_critic_loss(
    critic: CriticScore, real: Tensor, fake: Tensor, mix: Tensor, weight: Tensor, *, penalty: float
) -> Tensor:
    """Mean of critic(fake) - critic(real) + penalty * (|grad critic(x)| - 1)^2 (Gulrajani et al. 2017).

    The arguments are those of `sgan_critic_loss`.
    """
    steepness = (_slope(critic, real, fake, mix).square().sum(dim=1) + _TINY).sqrt()
    return _mean(critic(fake) - critic(real) + penalty * (steepness - 1).square(), weight)


def generator_loss(scores: Tensor, probabilities: Tensor) -> Tensor:
    """-E[critic(G)] for each row, with the expectation over branches taken exactly. Both are [B, K]."""
    return -(probabilities * scores).sum(dim=1)


def squared_error(points: Tensor, probabilities: Tensor, real: Tensor) -> Tensor:
    """|E[G] - real|^2 for each row. points: [B, K, D]. probabilities: [B, K]. real: [B, D]."""
    return ((probabilities[..., None] * points).sum(dim=1) - real).square().sum(dim=1)


def noise_loss(hidden: Tensor, noise: Tensor) -> Tensor:
    """Mean of -log(1 + |d sum(hidden) / d noise| / sqrt(N)), which keeps a generator listening to its noise [B, N]."""
    (slope,) = torch.autograd.grad(hidden.sum(), noise, create_graph=True)
    return -torch.log1p(slope.norm(dim=1) / math.sqrt(noise.shape[1])).mean()


def gaussian_log_density(deviations: Tensor, std: Tensor) -> Tensor:
    density: Tensor = Normal(deviations.new_zeros(()), std, validate_args=False).log_prob(deviations)
    return density


def gaussian_copula(z: Tensor, factor: Tensor, mask: Tensor | None) -> Tensor:
    """[B, M]: what correlation adds to the log-density of standard scores z [B, M, R] that are each N(0, 1).

    factor: [R, R], the correlation matrix's Cholesky factor. mask: [B, R], 0 for a score to marginalise; or None.
    """
    if mask is None:
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), device=z.device), upper=False)
        whitened, log_determinant = z @ inverse.T, factor.diagonal().log().sum()
    else:
        correlation = (factor @ factor.T) * mask[:, None] * mask[..., None] + torch.diag_embed(1 + _JITTER - mask)
        factor, z = torch.linalg.cholesky_ex(correlation).L, z * mask[:, None]
        whitened = torch.linalg.solve_triangular(factor, z.mT, upper=False).mT
        log_determinant = factor.diagonal(dim1=1, dim2=2).log().sum(dim=1, keepdim=True)
    return 0.5 * (z.square() - whitened.square()).sum(dim=2) - log_determinant


def mixture_log_density(
    log_weights: Tensor, deviations: Tensor, log_std: Tensor, mask: Tensor, copula: Tensor
) -> Tensor:
    """The log-density of a value with these `deviations` [B, M, R] from the Gaussians' means, over those in `mask`."""
    densities = gaussian_log_density(deviations, log_std.exp()) * mask[:, None]
    return (log_weights + densities.sum(dim=2) + copula).logsumexp(dim=1)


def tempered_mixture_score(
    log_weights: Tensor, deviations: Tensor, log_std: Tensor, mask: Tensor, copula: Tensor
) -> Tensor:
    """A stand-in for `mixture_log_density` that is easier to climb.

    Each Gaussian's gradient is scaled by its own spread (Seitzer et al. 2022), or the easy rows drown out the rest.
    The second term scores the mixture's overall mean and variance. Without it, a rare wide component absorbs
    the rows that are not fitted yet, and survives as noise in a world that has none.
    """
    weights, std = log_weights.exp()[..., None], log_std.exp()
    densities = gaussian_log_density(deviations, std) * mask[:, None]
    shares = (log_weights + densities.sum(dim=2) + copula).detach().softmax(dim=1)
    typical = (weights * std).detach().sum(dim=1).mean(dim=1, keepdim=True)
    by_component = (shares * (typical * log_weights + (std.detach() * densities).sum(dim=2) + copula)).sum(dim=1)
    deviation = (weights * deviations).sum(dim=1)
    spread = (weights * (std.square() + (deviations - deviation[:, None]).square())).sum(dim=1).sqrt()
    return by_component + (spread.detach() * gaussian_log_density(deviation, spread) * mask).sum(dim=1)


def energy_score(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], real: Tensor) -> Tensor:
    """The energy score E|G - real| - E|G - G'| / 2 for each row, from two sets of (points, probabilities)."""
    (points, probabilities), (others, other_probabilities) = first, second
    between = torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist")
    to_real = (probabilities * (points - real[:, None]).norm(dim=2)).sum(dim=1)
    apart: Tensor = torch.einsum("bk,bkl,bl->b", probabilities, between, other_probabilities)
    return torch.sub(to_real, 0.5 * apart)


def _slope(critic: CriticScore, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
    x = torch.lerp(fake, real, mix[:, None]).detach().requires_grad_()
    return torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0]  # the slope is itself differentiated


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp_min(_TINY)
