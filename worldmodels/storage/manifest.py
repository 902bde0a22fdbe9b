"""What a file of format 2 holds: each kind of part, and its entries. docs/formats.md says what they mean.

This table is the format, and the classes are not. A class that is renamed keeps its `@stored` kind, and a field that
is renamed is mapped there. Any other change is a new format, with a step in upgrade.py.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import optree

FORMAT_VERSION = 2
MANIFEST = {
    "description": "obs_names action_names labels frames source column_names report given",
    "experience": "starts start_counts examples lowest_reward highest_reward transitions rewarded terminations"
    " action_counts action_coverage action_range stretches episodes longest good_return extremes",
    "stretches": "obs action reward next_obs terminated episode is_start",
    "masks": "action_space states visits legal tried inputs weights sure",
    "mask inputs": "columns centre scale flag_columns flag_values patches",
    # The two kinds of dynamics.
    "counts": "states actions pair next_state reward terminated count",
    "networks": "family stochastic has_likelihood action_space codec support architecture weights few_states trainers"
    " redraws posteriors",
    # What a model keeps of the past, and the logged values of its given columns.
    "memory": "filter network observation_space limits ticks relative",
    "filter": "outputs inputs given model readout drift usual_miss predicted warm_up",
    "state space": "initial hidden output limits observed",
    "channels": "amounts angles ranges categories values centre scale",
    "replay": "values successor",
    # How observations become tensors.
    "codec": "layout moves inputs columns end_limits additive_reward payoffs nominal",
    "layout": "space parts",
    "tiles": "shape tiles",
    "camera": "space axis low high limits config weights",
    "moves": "grid tiles single edits rarity conserved",
    "inputs": "centre scale knee origin wraps vocabularies fourier_columns fourier_frequencies limit",
    "columns": "counts table low high wraps ticks ordered formulas",
    "formulas": "columns weights tolerance",
    "additive reward": "before after",
    "end limits": "low high",
    "support": "low high scale landmarks radius invariants",
    "posterior": "root noise unusual limit",
    # The shapes of the networks, and their training.
    "architecture": "generator payoff members",
    "generator": "width depth components window_cells logit_gain log_std_gain correlation_gain log_std_range"
    " calibration",
    "calibration": "origin mean_share spread_gain",
    "autoencoder": "shape codes hidden coarse_side patch_share blur_share",
    "paper networks": "frame_shape frames actions channels pixel_range delta noise_weight width noise_size leak",
    "trainer": "schedule arrays",
}

_CLASSES: dict[str, tuple[type, dict[str, str]]] = {}  # each kind's class, and the field behind each entry


class Part(NamedTuple):
    """A part as a file holds it, before any class has been built from it."""

    kind: str
    entries: dict[str, Any]


def stored[T](kind: str, **renamed: str) -> Callable[[type[T]], type[T]]:
    """Let a dataclass stand for a kind of part. `renamed` gives the field of each entry that has another name."""

    def register(cls: Any) -> Any:
        fields = {entry: renamed.get(entry, entry) for entry in MANIFEST[kind].split()}
        if stray := set(fields.values()) ^ {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"{cls.__name__} and the manifest of {kind!r} disagree on {sorted(stray)}.")
        _CLASSES[kind] = cls, fields
        return cls

    return register


def as_part(value: Any) -> Part:
    for kind, (cls, fields) in _CLASSES.items():
        if type(value) is cls:
            return Part(kind, {entry: getattr(value, field) for entry, field in fields.items()})
    raise TypeError(f"A {type(value).__name__} cannot be saved. Add its kind to the manifest, and mark it @stored.")


def build(content: Any) -> Any:
    """`content` with an object in place of each part. Every entry must be there: no default is ever relied on."""

    def one(value: Any) -> Any:
        if not isinstance(value, Part):
            return value
        cls, fields = _CLASSES[value.kind]
        return cls(**{field: build(value.entries[entry]) for entry, field in fields.items()})

    return optree.tree_map(one, content, is_leaf=lambda value: isinstance(value, Part))
