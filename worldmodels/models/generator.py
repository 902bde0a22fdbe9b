"""The generator of every neural family: grid moves, then each column's option, then real values from a mixture.

Each choice depends on those before it, so any joint distribution can be expressed, and no amount of noise
lands between two outcomes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodels.encoding.encoding import Choices, Condition, Signature
from worldmodels.encoding.moves import Moves
from worldmodels.models.choosers import SAME, Chooser, Mixture, Rows
from worldmodels.models.layers import Reader, SiteFinder, SiteReader, Sites, Table, mlp, one_hot

_FORBIDDEN = -1e4  # a logit whose odds are exactly 0 and whose gradients stay finite
_ODDS_GAIN = 5.0  # odds must move faster than means, or a critic drags a component across the gap between two modes
_SPREAD_GAIN = 0.4


class Context(NamedTuple):
    """A condition as the generator has read it."""

    summary: Tensor  # [B, width]
    drift: Tensor  # [B, reals], the part of their mean that is linear in the inputs
    allowed: list[Tensor]
    sites: Sites | None
    site_features: Tensor  # [B, S, width]


class Path(NamedTuple):
    """The discrete choices of N outcomes."""

    rows: Rows  # [N], the condition that each belongs to
    moves: Tensor  # [N, S], by site
    picks: list[Tensor]

    def take(self, nodes: Rows) -> "Path":
        return Path(nodes if self.rows is SAME else self.rows[nodes], self.moves[nodes], [p[nodes] for p in self.picks])


class Followed(NamedTuple):
    """What a generator makes of given discrete choices."""

    log_prob: Tensor  # [N]
    mixture: Mixture | None  # the distribution of the reals that follow each
    logits: list[Tensor]  # [N, options], of each column's pick

    @property
    def barrier(self) -> Tensor:
        """[N]: the mean log-odds of all allowed options. Unlike entropy, it still pulls on one with almost no odds."""
        terms = ((logits.log_softmax(dim=1) * (logits > _FORBIDDEN)).mean(dim=1) for logits in self.logits)
        return sum(terms, torch.zeros_like(self.log_prob))


class MoveChooser(nn.Module):
    """Visits sites in reading order; each one makes a move or passes, knowing the moves before it."""

    def __init__(self, moves: Moves, width: int) -> None:
        super().__init__()
        self.finder = SiteFinder(moves)
        self.reader = SiteReader(self.finder, width)
        hidden, logits = mlp(width, 1 if moves.single else 2), nn.Linear(width, len(moves))
        self.body = nn.Sequential(hidden, logits)
        self.said = nn.Embedding(len(moves), width, padding_idx=0)
        self.earlier = self.finder.offsets.index((0, 0))
        self.nearby = None if moves.single else Table(self.earlier, moves.tokens + 1, width)
        written = torch.zeros(len(moves), dtype=torch.long)
        written[moves.edits[:, 0]] = torch.from_numpy(moves.edits[:, 4] + 1)
        self.written: Tensor
        self.register_buffer("written", written, persistent=False)
        with torch.no_grad():  # most of a busy grid's cells pass
            logits.bias[0] += 0.0 if moves.single else math.log(len(self.finder.neighbours))
            self.said.weight *= 0.3

    def log_odds(self, context: Context, rows: Rows, moves: Tensor) -> Tensor:
        """[N, S, moves]: each site's odds, given the moves at the sites before it."""
        assert context.sites is not None
        allowed = context.sites.allowed
        if self.nearby is None:  # no move can have come before, so all of a row's outcomes share these
            return F.log_softmax(self.body(context.site_features).masked_fill(~allowed, _FORBIDDEN), dim=2)[rows]
        features, sites = context.site_features[rows], context.sites.cells[rows]
        written = moves.new_zeros(len(moves), len(self.finder.neighbours)).scatter_(1, sites, self.written[moves])
        nearby = self.nearby(one_hot(self.finder.around(written, sites, self.earlier), self.finder.values))
        messages = self.messages(features, moves)
        hidden = features + nearby + messages.cumsum(dim=1) - messages
        return F.log_softmax(self.body(hidden).masked_fill(~allowed[rows], _FORBIDDEN), dim=2)

    def messages(self, features: Tensor, moves: Tensor) -> Tensor:
        """What each move tells later choices: which move it was, and where."""
        messages: Tensor = self.said(moves) * (1 + features)
        return messages

    def log_prob(self, context: Context, path: Path) -> Tensor:
        terms = self.log_odds(context, path.rows, path.moves).gather(2, path.moves[..., None])[..., 0]
        if self.nearby is None:
            made = path.moves > 0
            terms = terms * (made.cumsum(dim=1) == made)  # nothing is decided after the one move
        return terms.sum(dim=1)

    def walk(self, context: Context, choose: Chooser) -> Path:
        """Skip from move to move, so that the cost follows the number of changes and not of cells."""
        sites, kinds = int(context.site_features.shape[1]), len(self.written) - 1
        order = torch.arange(sites, device=context.summary.device)
        moves = context.summary.new_zeros(context.summary.shape[0], sites, dtype=torch.long)
        path, odds = Path(SAME, moves, []), _next_move(self.log_odds(context, SAME, moves))
        while kinds:
            parents, options = choose(odds.log())
            path, site = path.take(parents), options // kinds
            path = path._replace(moves=torch.where(order == site[:, None], (options % kinds + 1)[:, None], path.moves))
            if self.nearby is None or not len(active := (site + 1 < sites).nonzero()[:, 0]):
                break
            odds = F.pad(odds.new_zeros(len(site), sites * kinds), (0, 1), value=1.0)  # the others can only stop
            going = path.take(active)
            odds[active] = _next_move(self.log_odds(context, going.rows, going.moves), order > site[active, None])
        return path


def _next_move(log_odds: Tensor, ahead: Tensor | None = None) -> Tensor:
    """[N, S * (moves - 1) + 1]: the odds of each move being the first among the sites `ahead`, and last, of none."""
    passes = log_odds[..., 0] if ahead is None else log_odds[..., 0] * ahead
    first = (log_odds[..., 1:] + (passes.cumsum(dim=1) - passes)[..., None]).exp()
    first = first if ahead is None else first * ahead[..., None]
    return torch.cat([first.flatten(1), passes.sum(dim=1, keepdim=True).exp()], dim=1)


class Generator(nn.Module):
    gains: Tensor

    def __init__(self, signature: Signature, *, width: int, depth: int, components: int) -> None:
        super().__init__()
        self.changes, self.cells = signature.changes, signature.cells if signature.moves else 0
        self.width, self.components, self.reals = width, components, len(signature.changes.free)
        sizes = [len(options) for options in self.changes.choices.values()]
        self.reader = Reader(signature, width)
        self.grid = MoveChooser(signature.moves, width) if signature.moves else None
        self.body = mlp(width, depth - 1) if sizes or self.reals else nn.Identity()
        self.heads = nn.ModuleList(nn.Linear(width, size) for size in sizes)
        self.said = nn.ModuleList(nn.Embedding(size, width) for size in sizes[: len(sizes) - (not self.reals)])
        if self.reals:
            self.odds, self.shapes = nn.Linear(width, components), nn.Linear(width, components * 2 * self.reals)
            self.shortcut = nn.Linear(signature.numbers, self.reals, bias=False)
            nn.init.zeros_(self.shortcut.weight)
            gains = torch.tensor([1.0, _SPREAD_GAIN]).repeat_interleave(self.reals).repeat(components)
            self.register_buffer("gains", gains, persistent=False)
            with torch.no_grad():  # components that start apart and narrow can settle on different modes
                places = (torch.rand(components, self.reals).argsort(dim=0) - (components - 1) / 2) * 3.5 / components
                self.shapes.bias[:] = torch.cat([places, torch.full_like(places, 1.75)], dim=1).flatten()
                self.shapes.weight *= 0.1
                self.odds.weight *= 0.1

    @property
    def has_choices(self) -> bool:
        """False in a world where nothing ever changes, which leaves nothing to train."""
        return bool(self.heads or self.reals or (self.grid is not None and len(self.grid.written) > 1))

    def read(self, condition: Condition) -> Context:
        summary = self.reader(condition)
        drift = self.shortcut(condition.numbers) if self.reals else summary[:, :0]
        if self.grid is None:
            return Context(summary, drift, condition.allowed, None, summary[:, :0, None])
        sites = self.grid.finder(condition.cells)
        return Context(summary, drift, condition.allowed, sites, self.grid.reader(sites, summary))

    def walk(self, context: Context, choose: Chooser) -> tuple[Path, Mixture | None]:
        """Make the discrete choices, and return them with the distribution of the reals that follow each."""
        path = Path(SAME, context.summary[:, :0], []) if self.grid is None else self.grid.walk(context, choose)
        hidden = self._after_moves(context, path)
        for index in range(len(self.heads)):
            parents, pick = choose(self._option_logits(context, path.rows, hidden, index))
            path = path.take(parents)
            path.picks.append(pick)
            hidden = self._after_pick(hidden[parents], index, pick)
        return path, self._mixture(context, path.rows, hidden)

    def follow(self, context: Context, path: Path) -> Followed:
        hidden = self._after_moves(context, path)
        log_prob = hidden.new_zeros(len(hidden)) if self.grid is None else self.grid.log_prob(context, path)
        logits = []
        for index, pick in enumerate(path.picks):
            logits.append(self._option_logits(context, path.rows, hidden, index))
            log_prob = log_prob - F.cross_entropy(logits[-1], pick, reduction="none")
            hidden = self._after_pick(hidden, index, pick)
        return Followed(log_prob, self._mixture(context, path.rows, hidden), logits)

    def path_of(self, context: Context, choices: Choices) -> Path:
        moves = choices.moves.long()
        return Path(SAME, moves if context.sites is None else moves.gather(1, context.sites.cells), choices.picks)

    def choices_of(self, context: Context, path: Path, reals: Tensor) -> Choices:
        moves = path.moves
        if context.sites is not None:
            moves = moves.new_zeros(moves.shape[0], self.cells).scatter(1, context.sites.cells[path.rows], moves)
        return Choices(moves, path.picks, self.changes.masked(reals, path.picks))

    def _after_moves(self, context: Context, path: Path) -> Tensor:
        hidden = context.summary[path.rows]
        if self.grid is None or not (self.heads or self.reals):
            return hidden
        return hidden + self.grid.messages(context.site_features[path.rows], path.moves).sum(dim=1)

    def _after_pick(self, hidden: Tensor, index: int, pick: Tensor) -> Tensor:
        return hidden + self.said[index](pick) if index < len(self.said) else hidden

    def _option_logits(self, context: Context, rows: Rows, hidden: Tensor, index: int) -> Tensor:
        logits: Tensor = self.heads[index](self.body(hidden))
        return torch.where(context.allowed[index][rows], logits, _FORBIDDEN) if context.allowed else logits

    def _mixture(self, context: Context, rows: Rows, hidden: Tensor) -> Mixture | None:
        if not self.reals:
            return None
        features = self.body(hidden)
        odds, shapes = _amplified(self.odds, _ODDS_GAIN, features), _amplified(self.shapes, self.gains, features)
        return Mixture(odds, shapes, context.drift[rows])


def _amplified(layer: nn.Linear, gain: Tensor | float, features: Tensor) -> Tensor:
    """layer(features) * gain. On the weights, the gain is a constant that an exported step pays nothing for."""
    return torch.addmm(layer.bias * gain, features, layer.weight.T * gain)
