"""The generator of every neural family: grid moves, then each column's option, then real values from a mixture.

Each choice depends on those before it, so any joint distribution can be expressed, and no amount of noise
lands between two outcomes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.nets import losses
from worldmodels.nets.config import GeneratorConfig
from worldmodels.nets.grid import GridMoveHead
from worldmodels.nets.layers import FORBIDDEN, ConditionEncoder, Linear, embedding, mlp
from worldmodels.nets.mixture import Mixture, MixtureHead
from worldmodels.nets.ordinal import OrdinalLogits
from worldmodels.nets.samplers import ALL_ROWS, Rows, Sampler
from worldmodels.nets.signature import Condition, OutcomeChoices, Signature


class EncodedCondition(NamedTuple):
    condition: Condition
    hidden: Tensor  # [B, width]
    sites: Any  # `Sites`, or None without a grid
    site_features: Any  # [B, S, width]


class DiscreteChoices(NamedTuple):
    """The moves and options of N outcomes."""

    rows: Rows  # [N], the condition that each belongs to
    moves: Tensor  # [N, S]
    picks: list[Tensor]

    def take(self, nodes: Rows) -> DiscreteChoices:
        rows = nodes if self.rows is ALL_ROWS else self.rows[nodes]
        return DiscreteChoices(rows, self.moves[nodes], [pick[nodes] for pick in self.picks])


class ScoredChoices(NamedTuple):
    log_prob: Tensor  # [N], of the discrete choices
    logits: list[Tensor]  # [N, options], of each column's pick
    mixture: Mixture | None  # the distribution of the reals that follow them


class Generator(nn.Module):
    def __init__(self, signature: Signature, config: GeneratorConfig, rng: torch.Generator) -> None:
        super().__init__()
        self.signature, self.config, width, reals = signature, config, config.width, len(signature.reals)
        self.encoder = ConditionEncoder(signature, width, rng)
        self.moves = GridMoveHead(signature.grid, config, rng) if signature.grid else None
        self.body = mlp(width, config.depth - 1, rng) if signature.options or reals else nn.Identity()
        self.option_logits, self.option_embeddings = nn.ModuleDict(), nn.ModuleDict()
        for index, (name, options) in enumerate(signature.options.items(), 1):
            landings = signature.ordered.get(name)
            self.option_logits[name] = (
                OrdinalLogits(landings, len(signature.numbers), width, rng)
                if landings
                else Linear(width, len(options), rng)
            )
            if reals or index < len(signature.options):
                self.option_embeddings[name] = embedding(len(options), width, rng)
            takes_real = (
                torch.tensor(options)[:, None] | torch.tensor([real != name for real in signature.reals]).bool()
            )
            self.register_buffer(f"real_mask_{name}", takes_real.float(), persistent=False)
        self._has_masks = any(0 < options.sum() < len(options) for options in signature.options.values())
        self.mixture = MixtureHead(len(signature.numbers), reals, config, rng) if reals else None

    @property
    def has_choices(self) -> bool:
        """False in a world where nothing ever changes, which leaves nothing to train."""
        return bool(self.signature.options or self.signature.reals or (self.moves and self.moves.kinds))

    def encode(self, condition: Condition) -> EncodedCondition:
        hidden = self.encoder(condition)
        if self.moves is None:
            return EncodedCondition(condition, hidden, None, None)
        sites = self.moves.windows(condition)
        return EncodedCondition(condition, hidden, sites, self.moves.encoder(sites, hidden))

    def sample(self, condition: Condition, sampler: Sampler) -> tuple[Rows, OutcomeChoices]:
        """The condition and the choices of each outcome that `sampler` reaches."""
        discrete, mixture = self.sample_discrete(self.encode(condition), sampler)
        if mixture is None:
            return discrete.rows, OutcomeChoices(discrete.moves, discrete.picks, discrete.moves[:, :0].float())
        nodes, means, stds, noise = sampler.reals(mixture)
        rows, moves, picks = discrete.take(nodes)
        return rows, OutcomeChoices(moves, picks, self.reals(means, stds, noise, picks))

    def reals(self, means: Tensor, stds: Tensor, noise: Tensor, picks: list[Tensor]) -> Tensor:
        """The real values from independent standard normal noise, with 0 where the option picked is exact."""
        if self.mixture is None:
            return means
        return (means + stds * (noise @ self.mixture.cholesky.T)) * self.real_mask(picks)

    def sample_discrete(self, encoded: EncodedCondition, sampler: Sampler) -> tuple[DiscreteChoices, Mixture | None]:
        """The discrete choices, and the distribution of the reals that follow each."""
        discrete = DiscreteChoices(ALL_ROWS, encoded.condition.sites, [])
        if self.moves is not None:
            discrete = DiscreteChoices(*self.moves.sample(encoded.sites, encoded.site_features, sampler), [])
        hidden = self._after_moves(encoded, discrete)
        for index, name in enumerate(self.signature.options):
            parents, pick = sampler.pick(self._logits(encoded, discrete.rows, hidden, index, name))
            discrete = discrete.take(parents)
            discrete.picks.append(pick)
            hidden = self._after_pick(hidden[parents], name, pick)
        return discrete, self._mixture(encoded, discrete.rows, hidden)

    def score_discrete(self, encoded: EncodedCondition, discrete: DiscreteChoices) -> ScoredChoices:
        hidden, logits = self._after_moves(encoded, discrete), []
        log_prob = hidden.new_zeros(len(hidden))
        if self.moves is not None:
            log_prob = self.moves.log_prob(encoded.sites, encoded.site_features, discrete.rows, discrete.moves)
        for index, (name, pick) in enumerate(zip(self.signature.options, discrete.picks, strict=True)):
            logits.append(self._logits(encoded, discrete.rows, hidden, index, name))
            log_prob = log_prob - nn.functional.cross_entropy(logits[-1], pick, reduction="none")
            hidden = self._after_pick(hidden, name, pick)
        return ScoredChoices(log_prob, logits, self._mixture(encoded, discrete.rows, hidden))

    def log_prob(self, condition: Condition, choices: OutcomeChoices, *, tempered: bool = False) -> Tensor:
        """The log-probability of each row's choices, with its reals in standardised units.

        `tempered` gives the form that is trained on, which has the same optimum.
        """
        discrete = DiscreteChoices(ALL_ROWS, choices.moves.long(), choices.picks)
        log_prob, _, mixture = self.score_discrete(self.encode(condition), discrete)
        if mixture is None or self.mixture is None:
            return log_prob
        mask, deviations = self.real_mask(choices.picks), choices.reals[:, None] - mixture.mean
        copula = deviations.new_zeros(())
        if len(self.signature.reals) > 1:  # it trains only itself, or one column's error would excuse another's
            z = (deviations / mixture.log_std.exp()).detach()
            copula = losses.gaussian_copula(z, self.mixture.cholesky, mask if self._has_masks else None)
        density = losses.tempered_mixture_score if tempered else losses.mixture_log_density
        return log_prob + density(mixture.log_weights, deviations, mixture.log_std, mask, copula)

    def features(self, condition: Condition) -> Tensor:
        """[B, width]: what the last layers see before any choice is made."""
        features: Tensor = self.body(self.encoder(condition))
        return features

    def mean_reals(self, condition: Condition, choices: OutcomeChoices) -> Tensor:
        """The expected reals, given the discrete choices."""
        discrete = DiscreteChoices(ALL_ROWS, choices.moves.long(), choices.picks)
        mixture = self.score_discrete(self.encode(condition), discrete).mixture
        return choices.reals if mixture is None else mixture.overall_mean

    def real_mask(self, picks: list[Tensor]) -> Tensor:
        """[N or 1, reals]: 1 where a column takes a real value, and 0 where the option picked is exact."""
        mask = self.encoder.numbers.weight.new_ones(1, len(self.signature.reals))
        for name, pick in zip(self.signature.options, picks, strict=True):
            if name in self.signature.reals and not self.signature.options[name].all():
                mask = mask * self.get_buffer(f"real_mask_{name}")[pick]
        return mask

    def _after_moves(self, encoded: EncodedCondition, discrete: DiscreteChoices) -> Tensor:
        hidden = encoded.hidden[discrete.rows]
        if self.moves is None or not (self.signature.options or self.signature.reals):
            return hidden
        return hidden + self.moves.embed(encoded.site_features[discrete.rows], discrete.moves).sum(dim=1)

    def _after_pick(self, hidden: Tensor, name: str, pick: Tensor) -> Tensor:
        return hidden + self.option_embeddings[name](pick) if name in self.option_embeddings else hidden

    def _logits(self, encoded: EncodedCondition, rows: Rows, hidden: Tensor, index: int, name: str) -> Tensor:
        numbers = [encoded.condition.numbers[rows]] if name in self.signature.ordered else []
        logits: Tensor = self.option_logits[name](self.body(hidden), *numbers)
        allowed = encoded.condition.allowed
        return torch.where(allowed[index][rows], logits, FORBIDDEN) if allowed else logits

    def _mixture(self, encoded: EncodedCondition, rows: Rows, hidden: Tensor) -> Mixture | None:
        return None if self.mixture is None else self.mixture(self.body(hidden), encoded.condition.numbers[rows])
