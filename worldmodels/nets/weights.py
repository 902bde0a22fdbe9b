"""A network's weights as named arrays, and their passage to a network with more inputs or outputs."""

import numpy as np
import torch
from torch import nn

from worldmodels.nets.generator import Generator

_HANDICAP = 5.0


def weights_of(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def load_weights[Network: nn.Module](network: Network, weights: dict[str, np.ndarray]) -> Network:
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network


def inherit_weights(network: nn.Module, old: nn.Module) -> None:
    """Copy what `old` has learned. Numbers and reals are matched by name; tokens and options only grow at their end."""
    weights = old.state_dict()
    for name, tensor in network.state_dict().items():
        if name in weights:
            named = _named_axes(network, name), _named_axes(old, name)
            pairs = [
                _shared(*(axes.get(axis, range(size)) for axes, size in zip(named, sizes, strict=True)))
                for axis, sizes in enumerate(zip(tensor.shape, weights[name].shape, strict=True))
            ]
            # A new input has no effect, and a new option next to no chance, until it has earned one.
            if name == "encoder.numbers.weight" or name.startswith("option_logits."):
                tensor.fill_(float(weights[name].min()) - _HANDICAP if name.endswith(".bias") else 0.0)
            tensor[np.ix_(*(pair[0] for pair in pairs))] = weights[name][np.ix_(*(pair[1] for pair in pairs))]


def _named_axes(network: nn.Module, parameter: str) -> dict[int, list]:
    if not isinstance(network, Generator):
        return {}
    numbers, reals = network.signature.numbers, network.signature.reals
    gaussians = [(component, real) for component in range(network.config.components) for real in reals]
    layers: dict[str, dict[int, list]] = {
        "encoder.numbers": {1: numbers},
        "mixture.linear": {0: reals, 1: numbers},
        "mixture": {0: reals, 1: reals},  # the correlation
        "mixture.offsets": {0: gaussians},
        "mixture.log_std": {0: gaussians},
    }
    layers |= {f"option_logits.{name}.linear": {1: numbers} for name in network.signature.ordered}
    return layers.get(parameter.rpartition(".")[0], {})


def _shared(new: list | range, old: list | range) -> tuple[list[int], list[int]]:
    """The places, in each, of the names that both have."""
    places = {name: place for place, name in enumerate(old)}
    shared = [place for place, name in enumerate(new) if name in places]
    return shared, [places[new[place]] for place in shared]
