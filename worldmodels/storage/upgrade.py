"""Files of older formats as the current one. Nothing else knows what they held.

A network of format 1 is a special case of today's, so its arrays only move. The constants below are those that
format 1 kept in its code.
"""

import math
import re
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.storage.manifest import Part

_GENERATOR = {
    "logit_gain": 5.0,
    "correlation_gain": 3.0,
    "log_std_gain": 0.4,
    "calibration": None,
    "log_std_range": (math.log(1e-4), math.log(5.0)),
}
_AUTOENCODER = {"hidden": 128, "coarse_side": 16, "patch_share": 5 / 16, "blur_share": 1 / 16}
_PAPER = {"width": 512, "noise_size": 128, "leak": 0.001}
_FREQUENCIES = (2.0, 4.0, 8.0, 16.0)
# Whether each family was stochastic, and had a likelihood.
_TRAITS = {"sgan": (True, False), "gp-wgan": (True, False), "deterministic": (False, False), "density": (True, True)}
_LAYERS = {
    "reader.": "encoder.",
    "grid.reader.": "moves.encoder.",
    "grid.body.0.": "moves.body.",
    "grid.body.1.": "moves.logits.",
    "grid.said.": "moves.embedding.",
    "grid.nearby.": "moves.earlier_moves.",
    "heads.": "option_logits.",
    "said.": "option_embeddings.",
    "odds.": "mixture.logits.",
    "shortcut.": "mixture.linear.",
}


def upgraded(content: Any, version: int) -> Any:
    return _from_format_1(content) if version == 1 else content


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    content = content | {
        "description": Part(
            "description", content["description"].entries | {"column_names": {}, "report": (), "given": 0}
        )
    }
    if "dynamics" not in content:
        return content
    kind, old = content["dynamics"]
    dynamics = Part("counts", old) if kind == "Tabular" else _networks(old, content["action_space"])
    experience = content["experience"].entries
    actions = np.hstack([leaf.reshape(len(leaf), -1) for leaf in _leaves(experience["examples"][1])]).astype(np.float64)
    experience = experience | {"action_range": np.stack([actions.min(axis=0), actions.max(axis=0)])}
    experience |= {"episodes": int(experience["start_counts"].sum()), "extremes": experience["examples"]}
    experience |= dict.fromkeys(("stretches", "longest", "good_return"))
    return content | {"dynamics": dynamics, "experience": Part("experience", experience), "masks": None}


def _leaves(batch: Any) -> list[np.ndarray]:
    parts = batch.values() if isinstance(batch, dict) else batch
    return [batch] if isinstance(batch, np.ndarray) else [leaf for part in parts for leaf in _leaves(part)]


def _networks(old: dict[str, Any], action_space: gym.Space) -> Part:
    encoding, sizes = old["encoding"].entries, old["architecture"].entries
    layout, readings, moves = encoding["layout"].entries, encoding["readings"].entries, encoding["moves"]
    inputs: Any = {name: readings[name] for name in ("centre", "scale", "vocabularies")} | {"limit": 30.0}
    inputs |= dict.fromkeys(("knee", "origin"), 0 * inputs["centre"]) | {"wraps": np.zeros(len(inputs["centre"]), bool)}
    inputs["fourier_columns"] = readings["waved"].repeat(len(_FREQUENCIES))
    inputs["fourier_frequencies"] = np.tile(_FREQUENCIES, len(readings["waved"]))
    columns = _columns(encoding["changes"].entries, len(inputs["centre"]))
    payoffs = _columns(encoding["payoffs"].entries, 3 + len(inputs["centre"]) + len(encoding["changes"].entries["low"]))
    parts = [
        part and (_camera(part.entries) if part.kind == "Camera" else Part("tiles", part.entries))
        for part in layout["parts"]
    ]
    codec = {
        "layout": Part("layout", layout | {"parts": parts}),
        "moves": moves and Part("moves", moves.entries | {"tiles": moves.entries["tokens"]}),
        "inputs": Part("inputs", inputs),
        "columns": Part("columns", columns),
        "payoffs": Part("columns", payoffs),
        "end_limits": None,
        "additive_reward": None,
        "nominal": encoding["nominal"],
    }
    generator = Part(
        "generator", sizes | _GENERATOR | {"window_cells": 100 if not moves or moves.entries["single"] else 25}
    )
    payoff = {"width": len(old["weights"]["head.reader.numbers.bias"]), "depth": 2, "components": 3, "window_cells": 1}
    architecture = {
        "generator": _paper(sizes["pixels"].entries, old["weights"]) if sizes["pixels"] else generator,
        "payoff": Part("generator", payoff | _GENERATOR),
        "members": sizes["members"],
    }
    nowhere = dict.fromkeys(("low", "high", "scale", "landmarks"), np.empty(0)) | {"radius": 0.0}
    support = encoding["support"].entries if encoding["support"] else nowhere
    stochastic, has_likelihood = _TRAITS[old["family"]]
    entries = {
        "family": old["family"],
        "stochastic": stochastic,
        "has_likelihood": has_likelihood and not any(part and part.kind == "camera" for part in parts),
        "action_space": action_space,
        "codec": Part("codec", codec),
        "support": Part("support", support | {"invariants": np.empty((0, 0))}),
        "architecture": Part("architecture", architecture),
        "weights": _weights(old["weights"], list(inputs["vocabularies"]), columns, payoffs, sizes["components"]),
        "few_states": old["situations"],
        "posteriors": [None] * sizes["members"],
        "trainers": {},
        "redraws": 4,
    }
    return Part("networks", entries)


def _columns(old: dict[str, Any], inputs: int) -> dict[str, Any]:
    """A column's options were: a real value if it was free, its steps, and its set values."""
    units = dict(zip(old["free"].tolist(), zip(old["carry"], old["centre"], old["scale"], strict=True), strict=True))
    options = []
    for column in range(len(old["low"])):
        rows = [(*units[column], np.inf)] if column in units else []
        if column in old["options"]:
            own = old["options"][column].entries
            reach = np.inf if own.get("reach") is None else own["reach"]
            rows += [(1, step, 0, np.inf) for step in own["steps"]] + [(0, value, 0, reach) for value in own["values"]]
        options.append(rows or [(1, 0, 0, np.inf)])
    table = [(*line, 0, -np.inf, np.inf, reach) for own in options for *line, reach in own]
    copies, never = old["copies"], np.zeros(len(options), bool)
    weights = np.zeros((inputs + len(options) + 1, len(copies)))
    weights[list(copies.values()), np.arange(len(copies))] = 1
    formulas = {"columns": np.array(list(copies), np.int64), "weights": weights, "tolerance": np.zeros(len(copies))}
    return {
        "counts": np.array(list(map(len, options)), np.int64),
        "table": np.array(table, np.float64).reshape(-1, 7).T.copy(),
        "low": old["low"],
        "high": old["high"],
        "wraps": never,
        "ticks": old["whole"].astype(np.float64),
        "ordered": never,
        "formulas": Part("formulas", formulas),
    }


def _weights(old: dict[str, np.ndarray], tokens: list[int], columns: Any, payoffs: Any, components: int) -> Any:
    """Layers were numbered, and are now named for their column."""
    choices, payoff_choices = (np.flatnonzero(each["counts"] > 1).tolist() for each in (columns, payoffs))
    payoff_tokens = [*tokens, *(f"next {column}" for column in tokens if column < len(columns["counts"]))]
    payoff_tokens += [f"option {column}" for column in choices]
    weights = {}
    for key, array in old.items():
        owner, name = re.findall(r"^(head|members\.\d+)\.(.*)", key)[0]
        in_payoff = owner == "head"
        prefix = "payoff." if in_payoff else f"{owner}."
        if numbered := re.fullmatch(r"(reader\.tokens|heads|said)\.(\d+)\.(\w+)", name):
            among = ((choices, payoff_choices), (tokens, payoff_tokens))[numbered[1] == "reader.tokens"][in_payoff]
            name = f"{numbered[1]}.{among[int(numbered[2])]}.{numbered[3]}"
        if name == "shortcut.weight":
            weights[prefix + "mixture.correlation"] = np.zeros((len(array), len(array)), np.float32)
        if name.startswith("shapes."):  # each component's offsets, and then its spreads
            halves = array.reshape(3 if in_payoff else components, 2, -1, *array.shape[1:]).swapaxes(0, 1)
            for layer, half in zip(("offsets", "log_std"), halves, strict=True):
                weights[prefix + name.replace("shapes", f"mixture.{layer}")] = half.reshape(-1, *array.shape[1:])
        else:
            layer = next((layer for layer in _LAYERS if name.startswith(layer)), "")
            weights[prefix + _LAYERS.get(layer, "") + name.removeprefix(layer)] = array
    return weights


def _camera(old: dict[str, Any]) -> Part:
    weights, (done, planned) = dict(old["weights"]), old.get("stopped_at") or (1, 1)
    weights |= {"noise_level": weights.pop("unrest"), "least_salience": weights.pop("faint")}
    weights["pruned"] = np.array(done > math.ceil(planned / 2) or done == planned)
    config = Part("autoencoder", _AUTOENCODER | {"shape": weights["background"].shape, "codes": len(weights["used"])})
    return Part("camera", old | {"config": config, "weights": weights})


def _paper(old: dict[str, Any], weights: dict[str, np.ndarray]) -> Part:
    shape = old["shape"]
    if len(shape) < 3:
        frame_shape = (1, 1, *shape)[-3:]
    elif shape[0] < min(shape[1:]) and shape[2] > 4 and (shape[0] <= 4 or shape[1] == shape[2]):
        frame_shape = shape
    else:
        frame_shape = (shape[2], *shape[:2])
    entries = {
        "frame_shape": (1, *frame_shape[1:]) if old["frames"] else frame_shape,
        "frames": max(1, old["frames"]),
        "actions": gym.spaces.flatdim(old["action_space"]),
        "channels": tuple(len(array) for name, array in weights.items() if name.startswith("members.0.convolve.")),
        "pixel_range": (old["low"], old["high"]),
    }
    return Part("paper networks", old | entries | _PAPER)
