"""The critic, and the generator's outcomes as the points that it judges."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.nets.generator import DiscreteChoices, EncodedCondition, Generator
from worldmodels.nets.grid import SiteEncoder
from worldmodels.nets.layers import FORBIDDEN, ConditionEncoder, Linear, embedding, mlp
from worldmodels.nets.losses import CriticScore
from worldmodels.nets.samplers import WithoutReplacementSampler
from worldmodels.nets.signature import Condition, OutcomeChoices

_BRANCHES_BEFORE_REALS = 3  # each of them is split again by the mixture
_LOCAL_REACH = 3.0  # standard deviations


class GeneratedOutcomes(NamedTuple):
    """K outcomes for each of B conditions, beside the real one. All but `real` carry the generator's gradients."""

    points: Tensor  # [B, K, D]
    probabilities: Tensor  # [B, K], summing to 1
    real: Tensor  # [B, D]
    critic_inputs: Any  # what the matching critic needs to see of the conditions
    entropy: Tensor | float = 0.0  # [B], of the discrete choices
    log_barrier: Tensor | float = 0.0  # [B]; unlike entropy, it still lifts an option with almost no probability
    penalty: Tensor | float = 0.0  # a term that the generator adds to its own loss


class CriticInputs(NamedTuple):
    encoded: EncodedCondition
    means: Tensor  # [B, K, reals], of the Gaussian behind each outcome
    stds: Tensor  # [B, K, reals]
    components: Tensor  # [B, K]
    masks: Tensor  # [B, K, reals]
    cholesky: Tensor  # [reals, reals], of their correlation


def generate(
    generator: Generator, rows: tuple[Condition, OutcomeChoices], rng: torch.Generator, *, branches: int, noisy: bool
) -> GeneratedOutcomes:
    """Up to `branches` outcomes for each condition in `rows`."""
    encoded, real = generator.encode(rows[0]), rows[1]
    count, device, has_reals = len(encoded.hidden), encoded.hidden.device, generator.mixture is not None
    sampler = WithoutReplacementSampler(
        count, min(branches, _BRANCHES_BEFORE_REALS) if has_reals else branches, rng, device
    )
    with torch.no_grad():
        discrete, _ = generator.sample_discrete(encoded, sampler)
    log_prob, logits, mixture = generator.score_discrete(encoded, discrete)
    surprisal, log_barrier = -log_prob.detach(), torch.zeros(count, device=device)
    means = stds = log_prob.new_zeros(len(log_prob), 0)
    components = torch.zeros_like(log_prob, dtype=torch.long)
    if mixture is not None:
        # Reals learn only through the branch that carries them, so one that dies early could never earn its way back.
        for each in logits:
            mean_log_prob = (each.log_softmax(dim=1) * (each > FORBIDDEN)).mean(dim=1)
            log_barrier = log_barrier + (sampler.weights * mean_log_prob.view(count, -1)).sum(dim=1)
        sampler.limit = branches
        nodes, components = sampler.pick(mixture.logits.detach())
        discrete, surprisal = discrete.take(nodes), surprisal[nodes]
        log_prob = log_prob[nodes] + mixture.log_weights[nodes, components]
        means, stds = mixture.mean[nodes, components], mixture.log_std[nodes, components].exp()
    reals = generator.reals(means, stds, torch.randn(means.shape, generator=rng).to(device) * noisy, discrete.picks)
    shape = sampler.weights.shape
    # The value of the last factor is 1; its gradient is that of each branch's probability.
    probabilities = sampler.weights * (log_prob - log_prob.detach()).exp().view(shape)
    probabilities = probabilities / probabilities.sum(dim=1, keepdim=True)
    masks = generator.real_mask(discrete.picks).expand_as(means)
    means, stds, components, masks = (part.detach().unflatten(0, shape) for part in (means, stds, components, masks))
    cholesky = reals[:0] if generator.mixture is None else generator.mixture.cholesky.detach()
    return GeneratedOutcomes(
        points=_as_points(generator, discrete, reals).unflatten(0, shape),
        probabilities=probabilities,
        real=_as_points(generator, DiscreteChoices(None, real.moves.long(), real.picks), real.reals),
        critic_inputs=CriticInputs(encoded, means, stds, components, masks, cholesky),
        entropy=(probabilities * surprisal.view(shape)).sum(dim=1),
        log_barrier=log_barrier,
    )


def _as_points(generator: Generator, discrete: DiscreteChoices, reals: Tensor) -> Tensor:
    """[N, D]: the change of the one-hot cells around each site, then the one-hot options, then the reals."""
    parts = [] if generator.moves is None else [generator.moves.windows.effects[discrete.moves].flatten(1)]
    options = generator.signature.options.values()
    parts += [F.one_hot(pick, len(among)).float() for pick, among in zip(discrete.picks, options, strict=True)]
    return torch.cat([*parts, reals], dim=1)


class Critic(nn.Module):
    """D(c, x): a term linear in x, which matches means, and a network on top, which matches the rest."""

    def __init__(self, generator: Generator, rng: torch.Generator) -> None:
        super().__init__()
        signature, width = generator.signature, generator.config.width
        self.reals = len(signature.reals)
        self.columns = sum(map(len, signature.options.values())) + self.reals
        self.encoder, self.body = ConditionEncoder(signature, width, rng), mlp(width, 1, rng)
        self.slopes, self.entry = Linear(width, self.columns or 1, rng), Linear(self.columns or 1, width, rng)
        self.joint = nn.Sequential(mlp(width, 1, rng), Linear(width, 1, rng, bias=False))
        self.site_encoder = None
        if generator.moves is not None:
            self.effects = generator.moves.windows.effects.shape[1]
            self.site_encoder, self.site_body = SiteEncoder(generator.moves.windows, width), mlp(width, 1, rng)
            self.site_slopes = Linear(width, self.effects, rng)
            self.site_entry = Linear(self.effects, width, rng, bias=False)
        self.local = ComponentCritic(self.reals, generator.config.components, width, rng) if self.reals else None

    def forward(self, inputs: CriticInputs, rows: Tensor) -> CriticScore:
        """The critic's score as a function of points [P, D], whose conditions are `rows` [P]."""
        encoded = self.encoder(inputs.encoded.condition)
        slopes = self.slopes(self.body(encoded))[rows] if self.columns else None
        if self.site_encoder is not None:
            features = self.site_body(self.site_encoder(inputs.encoded.sites, encoded))
            site_slopes, site_gates = self.site_slopes(features)[rows], features[rows]
        local = None if self.local is None else self.local(inputs, encoded, rows)
        encoded = encoded[rows]

        def score(points: Tensor) -> Tensor:
            on_grid, on_columns = points.split([points.shape[1] - self.columns, self.columns], dim=1)
            total, hidden = points.new_zeros(len(points)), encoded
            if slopes is not None:
                total, hidden = (slopes * on_columns).sum(dim=1), hidden + self.entry(on_columns)
            if self.site_encoder is not None:
                on_sites = on_grid.unflatten(1, (-1, self.effects))
                total = total + (site_slopes * on_sites).sum(dim=(1, 2))
                hidden = hidden + (self.site_entry(on_sites) * (1 + site_gates)).sum(dim=1)
            if local is not None:
                total = total + local(on_columns[:, -self.reals :])
            return total + self.joint(hidden)[:, 0]

        return score


class ComponentCritic(nn.Module):
    """A term of the critic at the scale of each Gaussian, with slopes that move it, widen it and correlate its reals.

    A mode may be far narrower than any feature that the critic's network would learn in time.
    """

    def __init__(self, reals: int, components: int, width: int, rng: torch.Generator) -> None:
        super().__init__()
        self.entry, self.embedding = Linear(2 * reals, width, rng), embedding(components, width, rng)
        self.cross_slopes = nn.Parameter(torch.zeros(reals, reals))
        self.slopes = nn.Sequential(nn.SiLU(), Linear(width, 2 * reals, rng))

    def forward(self, inputs: CriticInputs, encoded: Tensor, rows: Tensor) -> CriticScore:
        gaussian = self.entry(torch.cat([inputs.means, inputs.stds], dim=2)) + self.embedding(inputs.components)
        mean_slope, std_slope = self.slopes(encoded[:, None] + gaussian)[rows].chunk(2, dim=2)
        means, stds, masks = inputs.means[rows], inputs.stds[rows], inputs.masks[rows]
        cholesky = inputs.cholesky
        whitening = torch.linalg.solve_triangular(cholesky.T, torch.eye(len(cholesky), device=rows.device), upper=True)
        scales = masks * stds * cholesky.diagonal()

        def score(reals: Tensor) -> Tensor:
            z = ((reals[:, None] - means) / stds * masks) @ whitening
            nearness, size = torch.exp(-z.square().mean(dim=2) / (2 * _LOCAL_REACH**2)), (1 + z.square()).sqrt()
            slope = mean_slope + (z / size) @ self.cross_slopes.tril(-1).T
            total: Tensor = (nearness * (scales * (slope * z + std_slope * size)).sum(dim=2)).sum(dim=1)
            return total

        return score
