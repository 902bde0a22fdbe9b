"""What the autoencoder of camera frames is trained to do."""

import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodels.nets.autoencoder import PLACE_LATENTS, Autoencoder
from worldmodels.training.examples import Examples
from worldmodels.training.job import Job
from worldmodels.training.optimiser import MOMENTUM, Optimiser
from worldmodels.training.schedule import Budget
from worldmodels.training.trainer import train

CODE_NOISE = 0.15
_BATCH, _SAMPLE, _RATE = 64, 512, 2e-3
# The price of a unit of squared code, against an error of 1 for drawing the bare background. The high one decides
# which codes are worth having, about those that explain 1% or more; the low one then lets them be precise.
_PRUNING_COST, _REFINING_COST = 0.4, 0.02


def train_autoencoder(
    name: str, network: Autoencoder, frames: Tensor, steps: int, rng: torch.Generator, job: Job
) -> None:
    """A network whose codes are already chosen is only refined, for a quarter of `steps`."""
    sample = frames[torch.randperm(len(frames), generator=rng)[:_SAMPLE]].float()
    if not network.noise_level.any():
        network.measure_background(sample)
    inherited = job.inherited.get(name)
    steps = max(1, steps // 4) if network.pruned and not (inherited and inherited.schedule) else steps
    examples = Examples(frames, torch.ones(len(frames)), torch.zeros(len(frames)), len(frames), all_at_once=False)
    train(name, _Reconstruction(network, sample, len(frames), rng), examples, Budget(steps, steps, _BATCH), rng, job)


class _Reconstruction:
    """Noise on the codes and a price on their size leave unused codes at 0, and the others smooth."""

    def __init__(self, network: Autoencoder, sample: Tensor, frames: int, rng: torch.Generator) -> None:
        self.network, self.sample, self.rng = network, sample, rng
        self.optimisers = [Optimiser(network, _RATE, MOMENTUM)]
        self.energy = (sample - network.background).square().mean().clamp_min(1e-8)
        # With few frames, a code or an exact place could tell each apart, and the decoder would learn them by heart.
        self.cost_factor, self.latent_noise = 1 + 1000 / frames, min(1.0, 100 / frames)

    def step(self, rows: Tensor, weight: Tensor, progress: float) -> None:
        network = self.network
        if progress >= 0.5 and not network.pruned:
            network.used[:] = network.encode(self.sample).detach()[:, PLACE_LATENTS:].std(dim=0) > CODE_NOISE / 2
            network.pruned.fill_(True)
        cost = _REFINING_COST if network.pruned else _PRUNING_COST * min(1, 5 * progress)
        self.optimisers[0].step(self.score(network, rows, cost) @ weight, progress)

    def score(self, network: Autoencoder, rows: Tensor, cost: float = 0.0) -> Tensor:
        frames = rows.float()
        place, codes = network.encode(frames).tensor_split([PLACE_LATENTS], dim=1)
        noisy = codes + CODE_NOISE * torch.randn(codes.shape, generator=self.rng) * network.used
        noise = self.latent_noise * F.pad(torch.randn(len(codes), 2 + codes.shape[1], generator=self.rng), (1, 0))
        patch = network.decode_patch(torch.cat([place, noisy], dim=1) + noise, place)
        rest = network.decode_rest(torch.cat([place + noise[:, :PLACE_LATENTS], noisy], dim=1))
        # The patch has first claim on what it can explain: it carries over to new places, and the rest does not.
        left = frames - network.background - patch
        error = (left.square() + (left.detach() - rest).square()).mean(dim=(1, 2, 3)) / self.energy
        return error + self.cost_factor * cost * codes.square().sum(dim=1)
