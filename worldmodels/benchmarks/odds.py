"""The odds of a default fit on the worlds of `operations`. These are rows of the trust benchmark."""

from collections import Counter
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.benchmarks import operations
from worldmodels.benchmarks.runner import Case, Result, timed
from worldmodels.control.value_iteration import ValueIteration
from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.exact import evaluate_exact
from worldmodels.evaluation.exact_dynamics import exact_return
from worldmodels.fitting import fit
from worldmodels.model.dynamics import Outcome
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

_collect = partial(collect, progress=False)


def _fitted(env: Any, steps: int, family: str, seed: int) -> tuple[Transitions, WorldModel, Result]:
    data = _collect(env, steps, seed=seed)
    model, seconds = timed(fit, data, family, seed=seed, progress=False)
    return data, model, {"fit (s)": seconds}


def _redrawn(model: WorldModel, data: Transitions, times: int, seed: int) -> Outcome:
    step = batches.repeat((data.obs, data.action), times)
    return model.with_task(unknown="flag").sample(*step, np.random.default_rng(seed))


def _imagined(model: WorldModel, steps: int, seed: int) -> Transitions:
    return _collect(LearnedTransitionVectorEnv(model, 50), steps, seed=seed)


def rare_loss(loss: float, chance: float, noise: float, family: str, seed: int) -> Result:
    """The worse of the reward and the column. A stray draw is over 6 spreads from both modes."""
    data, model, time = _fitted(operations.rare_loss(loss, chance, noise), 50_000, family, seed)
    outcome, errors, strays = _redrawn(model, data, 10, seed), [], []
    for drawn, logged in ((outcome.reward, data.reward), (outcome.next_obs[:, 1], data.next_obs[:, 1])):
        lost = np.abs(drawn + loss) <= 0.6 * noise * loss
        errors.append(abs(lost.mean() / np.mean(logged < -loss / 2) - 1))
        strays.append(np.mean(~lost & (np.abs(drawn - 1) > 6 * noise)))
    return {"error of the share": max(errors), "stray draws": max(strays)} | time


def amounts(constants: tuple[float, ...], family: str, seed: int) -> Result:
    """The worst of demand, price, sunshine and cost."""
    data, model, time = _fitted(operations.amounts(*constants), 20_000, family, seed)
    outcome = _redrawn(model, data, 10, seed)
    drawn, logged = (np.c_[each.next_obs[:, 1:], -each.reward] for each in (outcome, data))
    return {
        "wrong sign": np.mean(drawn < 0),
        "error of the mean": np.abs(drawn.mean(axis=0) / logged.mean(axis=0) - 1).max(),
        "error of the 99th percentile": np.abs(
            np.quantile(drawn, 0.99, axis=0) / np.quantile(logged, 0.99, axis=0) - 1
        ).max(),
    } | time


def coupled(correlation: float, scale: float, family: str, seed: int) -> Result:
    data, model, time = _fitted(operations.coupled(correlation, scale), 20_000, family, seed)
    noise = _redrawn(model, data, 1, seed).next_obs[:, :2] - 0.8 * data.obs[:, :2]
    paths = _imagined(model, 10_000, seed)
    drift = np.bincount(paths.episode, (paths.next_obs - paths.obs)[:, 2:].sum(axis=1))
    return {
        "correlation": np.corrcoef(noise.T)[0, 1] * np.sign(correlation),
        "drift of the sum": np.abs(drift).max() / data.obs[:, 2].std(),
    } | time


def wheel(low: float, period: float, noise: float, family: str, seed: int) -> Result:
    world = operations.wheel(low, period, noise)
    _, model, time = _fitted(world, 20_000, family, seed)
    fresh = _collect(world, 20_000, seed=seed + 1000)
    drawn = _redrawn(model, fresh, 1, seed).next_obs[:, 0]
    error = np.abs((drawn - fresh.next_obs[:, 0] + period / 2) % period - period / 2)
    seam, angles = (
        np.abs(fresh.next_obs - fresh.obs)[:, 0] > period / 2,
        np.r_[drawn, _imagined(model, 20_000, seed).obs[:, 0]],
    )
    outside = (angles < np.float32(low)) | (angles > np.float32(low + period))
    return {
        "error at the seam, over elsewhere": error[seam].mean() / error[~seam].mean(),
        "outside": outside.mean(),
    } | time


def deadline(steps: int, hazard: float, seed: int) -> Result:
    """Of the episodes that come within one step of the end, the share that ends on it; and those that end early."""
    _, model, time = _fitted(operations.deadline(steps, hazard), 20_000, "auto", seed)
    paths = _imagined(model, 500 * steps, seed)
    lengths = np.bincount(paths.episode)[np.bincount(paths.episode, paths.terminated | paths.truncated) > 0]
    on_time = np.mean(lengths == steps) / (1 - hazard) ** (steps - 1)
    return {"on time, over the true share": on_time, "late": np.mean(lengths > steps)} | time


def inventory(constants: tuple[Any, ...], seed: int) -> Result:
    """L1 is over (stock, reward), on the pairs that the data holds."""
    world = operations.Inventory(*constants)
    data, model, time = _fitted(world, 20_000, "auto", seed)
    seen, outcome = Counter(zip(data.obs.tolist(), data.action.tolist(), strict=True)), _redrawn(model, data, 5, seed)
    steps = zip(*batches.repeat((data.obs, data.action), 5), outcome.next_obs, outcome.reward, strict=True)
    possible = {(s, a, *row[1:3]) for s, by_action in world.P.items() for a, rows in by_action.items() for row in rows}
    planner, result = ValueIteration(model, seed=seed), {}
    for name, fitted in (("L1", model), ("tabular's", fit(data, "tabular"))):
        pairs = evaluate_exact(fitted, world, draws=10_000, rng=np.random.default_rng(seed)).pairs
        result[name] = np.mean([pair.joint_l1 for pair in pairs if seen[int(pair.obs), pair.action]])
    planned, best = (
        exact_return(world, policy, horizon=100) for policy in (lambda obs: planner.predict(obs)[0], "optimal")
    )
    return (
        result
        | {"impossible": np.mean([step not in possible for step in steps]), "of the optimum": planned / best}
        | time
    )


def game_2048(fours: float, seed: int) -> Result:
    world = operations.game_2048(3, fours)
    data, model, time = _fitted(world, 100_000, "auto", seed)
    fresh = _collect(world, 5000, seed=seed + 1000)
    outcome, paths = _redrawn(model, fresh, 1, seed), _imagined(model, 20_000, seed)

    def is_legal(board: np.ndarray, action: int, drawn: np.ndarray) -> bool:
        moved = operations.slide(board, action)[0]
        added = (drawn - moved)[drawn != moved]
        if (moved == board).all():
            return not len(added)
        return len(added) == 1 and added[0] in (1, 2) and not moved[drawn != moved].any()

    illegal = ~np.array(list(map(is_legal, fresh.obs, fresh.action, outcome.next_obs, strict=True)))
    ratio = data.terminated.mean() / paths.terminated.mean()
    return {"illegal and known": np.mean(illegal & outcome.known), "length ratio": ratio} | time


def lander(seed: int) -> Result:
    """Ends are drawn from held-out states and actions alone, as an env would draw them."""
    _, model, time = _fitted("LunarLander-v3", 10_000, "auto", seed)
    fresh = _collect(gym.make("LunarLander-v3"), 20_000, seed=seed + 1000)
    outcome = _redrawn(model, fresh, 1, seed)
    return {
        "precision": fresh.terminated[outcome.terminated].mean(),
        "recall": outcome.terminated[fresh.terminated].mean(),
        "exact final rewards": np.mean(np.abs(outcome.reward[outcome.terminated]) == 100),
    } | time


_NEURAL: dict[str, Any] = {
    "loss-a": partial(rare_loss, 500, 1 / 500, 0.1),
    "loss-b": partial(rare_loss, 80, 1 / 300, 0.5),
    "amounts-a": partial(amounts, (1.0, 1.0, 800.0)),
    "amounts-b": partial(amounts, (40.0, 0.5, 1.2)),
    "coupled-a": partial(coupled, 0.99, 1.0),
    "coupled-b": partial(coupled, -0.99, 50.0),
    "wheel-a": partial(wheel, -np.pi, 2 * np.pi, 0.02),
    "wheel-b": partial(wheel, 0.0, 360.0, 0.1),
}
CASES: dict[str, Case] = {
    **{f"{name}-{family}": partial(case, family) for name, case in _NEURAL.items() for family in ("density", "sgan")},
    "deadline-a": partial(deadline, 100, 0.0),
    "deadline-b": partial(deadline, 60, 0.002),
    "inventory-a": partial(inventory, (20, 11, 4.0, 3.0, 0.0)),
    "inventory-b": partial(inventory, (30, 16, 7.0, 2.5, 2.0)),
    "2048-a": partial(game_2048, 0.1),
    "2048-b": partial(game_2048, 0.5),
    "lander": lander,
}
