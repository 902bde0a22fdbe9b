"""The critic, and the generator's outcomes as the points that it judges."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.encoding.encoding import Choices, Condition, Signature
from worldmodels.models.choosers import Branches, Mixture, thin
from worldmodels.models.generator import Context, Generator, Path
from worldmodels.models.layers import Reader, SiteReader, mlp
from worldmodels.models.losses import Score

_BRANCHES_BEFORE_REALS = 3  # each of them is split again by the mixture


class Proposal(NamedTuple):
    """A generator's outcomes for B conditions, beside the real ones."""

    points: Tensor  # [B, K, D]
    odds: Tensor  # [B, K], summing to 1
    real: Tensor  # [B, D]
    entropy: Tensor  # [B], of the discrete choices
    penalty: Tensor | float  # a term that the generator adds to its own loss
    view: object  # what the matching critic needs to see of the conditions
    barrier: Tensor | float = 0.0  # [B], see `Followed`


class View(NamedTuple):
    condition: Condition
    context: Context
    centres: Tensor  # [B, K, reals]: where the generator's branches lie,
    spreads: Tensor  # how wide they are,
    components: Tensor  # [B, K]: and which of the mixture's components each is


def propose(
    generator: Generator, condition: Condition, choices: Choices, rng: torch.Generator, *, branches: int, noisy: bool
) -> Proposal:
    """Up to `branches` outcomes a condition, whose odds and real values carry the generator's gradients."""
    context = generator.read(condition)
    count = len(context.summary)
    chooser = Branches(count, min(branches, _BRANCHES_BEFORE_REALS) if generator.reals else branches, rng)
    with torch.no_grad():
        path, _ = generator.walk(context, chooser)
    followed = generator.follow(context, path)
    log_prob, mixture, weights = followed.log_prob.view(count, -1), followed.mixture, chooser.weights
    # Reals learn only through the branch that carries them, so one that dies early could never earn its way back.
    barrier = (weights * followed.barrier.view(count, -1)).sum(dim=1) if generator.reals else 0.0
    centres = spreads = log_prob.new_zeros(*log_prob.shape, 0)
    surprise = -log_prob.detach()
    components = torch.zeros_like(weights, dtype=torch.long)
    if mixture is not None:  # split each branch by the mixture's components
        kept, weights = _split(weights, mixture, branches, rng)
        nodes, components = kept // generator.components, kept % generator.components
        surprise = surprise.flatten()[nodes]
        log_prob = log_prob.flatten()[nodes] + mixture.log_odds[nodes, components]
        mean, log_scale = mixture.gaussians()
        centres, spreads = mean[nodes, components], log_scale[nodes, components].exp()
        path = path.take(nodes.flatten())
    noise = torch.randn(centres.shape, generator=rng, device=rng.device) * noisy
    # The value of the last factor is 1; its gradient is that of each branch's probability.
    odds = weights * (log_prob - log_prob.detach()).exp()
    odds = odds / odds.sum(dim=1, keepdim=True)
    points = _points(generator, path, (centres + spreads * noise).flatten(0, 1)).unflatten(0, odds.shape)
    real = _points(generator, generator.path_of(context, choices), choices.reals)
    entropy = (odds * surprise).sum(dim=1)
    view = View(condition, context, centres.detach(), spreads.detach(), components)
    return Proposal(points, odds, real, entropy, 0.0, view, barrier)


def _split(weights: Tensor, mixture: Mixture, limit: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Up to `limit` of each row's (branch, component) pairs, as flat indices into the mixture, and their weights."""
    weights = (weights.reshape(-1, 1) * mixture.log_odds.detach().exp()).view(len(weights), -1)
    kept = torch.arange(weights.numel(), device=weights.device).view_as(weights)
    if weights.shape[1] <= limit:
        return kept, weights
    places, weights = thin(weights, limit, rng)
    return kept.gather(1, places), weights


def _points(generator: Generator, path: Path, reals: Tensor) -> Tensor:
    """[N, D]: the change of the one-hot cells around each site, then the one-hot options, then the reals."""
    parts = [] if generator.grid is None else [generator.grid.finder.effects[path.moves].flatten(1)]
    options = generator.changes.choices.values()
    parts += [F.one_hot(pick, len(among)).float() for pick, among in zip(path.picks, options, strict=True)]
    return torch.cat([*parts, generator.changes.masked(reals, path.picks)], dim=1)


class Critic(nn.Module):
    """D(c, x): a term linear in x, which matches means, and a network on top, which matches the rest."""

    def __init__(self, signature: Signature, generator: Generator, width: int) -> None:
        super().__init__()
        self.reals = generator.reals
        self.columns = sum(map(len, signature.changes.choices.values())) + self.reals
        self.reader, self.body = Reader(signature, width), mlp(width, 1)
        self.slopes = nn.Linear(width, self.columns or 1)
        self.entry = nn.Linear(self.columns or 1, width)
        self.joint = nn.Sequential(mlp(width, 1), nn.Linear(width, 1, bias=False))
        self.site_reader = None
        if generator.grid is not None:
            self.effects = generator.grid.finder.effects.shape[1]
            self.site_reader, self.site_body = SiteReader(generator.grid.finder, width), mlp(width, 1)
            self.site_slopes, self.site_entry = (
                nn.Linear(width, self.effects),
                nn.Linear(self.effects, width, bias=False),
            )
        if self.reals:
            self.lens = nn.Sequential(mlp(width, 0), nn.Linear(width, 2 * self.reals))
            self.lens_component = nn.Embedding(generator.components, width)
            self.lens_entry = nn.Linear(2 * self.reals, width)

    def forward(self, view: View, rows: Tensor) -> Score:
        """The critic's score as a function of points [P, D], whose conditions are `rows` [P]."""
        whole = self.reader(view.condition)
        slopes = self.slopes(self.body(whole))[rows] if self.columns else None
        if self.site_reader is not None:
            features = self.site_body(self.site_reader(view.context.sites, whole))
            site_slopes, site_gates = self.site_slopes(features)[rows], features[rows]
        if self.reals:
            branch = self.lens_entry(torch.cat([view.centres, view.spreads], dim=2))
            branch = branch + self.lens_component(view.components)
            tilt, bend = self.lens(whole[:, None] + branch)[rows].chunk(2, dim=2)
            centres, spreads = view.centres[rows], view.spreads[rows]
        whole = whole[rows]

        def score(points: Tensor) -> Tensor:
            on_grid, on_columns = points.split([points.shape[1] - self.columns, self.columns], dim=1)
            total, hidden = points.new_zeros(len(points)), whole
            if slopes is not None:
                total, hidden = (slopes * on_columns).sum(dim=1), hidden + self.entry(on_columns)
            if self.site_reader is not None:
                on_sites = on_grid.unflatten(1, (-1, self.effects))
                total = total + (site_slopes * on_sites).sum(dim=(1, 2))
                hidden = hidden + (self.site_entry(on_sites) * (1 + site_gates)).sum(dim=1)
            if self.reals:
                # A mode may be far narrower than any feature the network would learn in time, so each branch
                # gets a lens at its own scale: a tilt that moves it and a bend that widens it.
                z = (on_columns[:, None, -self.reals :] - centres) / spreads
                reach = torch.exp(-z.square().mean(dim=2) / 18)
                total = total + (reach * (spreads * (tilt * z + bend * (1 + z.square()).sqrt())).sum(dim=2)).sum(dim=1)
            return total + self.joint(hidden)[:, 0]  # type: ignore[no-any-return]

        return score
