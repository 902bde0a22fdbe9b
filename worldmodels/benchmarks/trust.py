"""Whether a model can be trusted on envs that are not ours: its odds, its spread, and the agents trained inside it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.benchmarks import estimates, odds
from worldmodels.benchmarks.runner import Case, Result, run_cases, timed
from worldmodels.benchmarks.worlds import Jumps
from worldmodels.control.offline import train_agent
from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.compare import compare
from worldmodels.evaluation.exact import evaluate_exact
from worldmodels.fitting import fit
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

_collect, _fit = partial(collect, progress=False), partial(fit, progress=False)


def toy_text(env_id: str, family: str, seed: int, steps: int = 200_000, **arguments: Any) -> Result:
    """L1 over (next state, reward, terminated), on the pairs seen 100 times or more."""
    env = gym.make(env_id, **arguments)
    data = _collect(env, steps, seed=seed)
    seen = Counter(zip(data.obs.tolist(), data.action.tolist(), strict=True))
    model, seconds = timed(_fit, data, family, seed=seed)

    def error(fitted: Any) -> float:
        pairs = evaluate_exact(fitted, env, draws=10_000, rng=np.random.default_rng(seed)).pairs
        return float(np.mean([pair.joint_l1 for pair in pairs if seen[int(pair.obs), pair.action] >= 100]))

    return {"joint L1": error(model), "tabular's": error(_fit(data, "tabular")), "fit (s)": seconds}


def jumps(modes: int, dimensions: int, family: str, seed: int) -> Result:
    """The worst error over modes and actions. A draw is between modes if it is 5 spreads from the nearest."""
    world, rng = Jumps(modes, dimensions), np.random.default_rng(seed)
    env = gym.wrappers.TimeLimit(world, 20)
    model, seconds = timed(_fit, _collect(env, 20_000, seed=seed), family, seed=seed)
    obs, shares, spreads, between = _collect(env, 20_000, seed=seed + 1000).obs, [], [], []
    for action, chances in enumerate(world.odds):
        offsets = (model.sample(obs, np.full(len(obs), action), rng).next_obs - world.SHRINK * obs)[
            :, None
        ] - world.jumps
        mode = np.linalg.norm(offsets, axis=2).argmin(axis=1)
        z = offsets[np.arange(len(obs)), mode] / world.spreads[mode, None]
        inside = np.abs(z).max(axis=1) <= 5
        shares += list(np.abs(np.bincount(mode, minlength=modes) / len(obs) - chances))
        spreads += [abs(np.sqrt(np.square(z[inside & (mode == index)]).mean()) - 1) for index in range(modes)]
        between.append(1 - inside.mean())
    return {"share error": max(shares), "spread error": max(spreads), "between modes": max(between), "fit (s)": seconds}


def agent(env_id: str, steps: int, family: str, seed: int) -> Result:
    model, seconds = timed(_fit, _collect(env_id, steps, seed=seed), family, seed=seed)
    policy = train_agent(model, seed=seed, progress=False)
    result = compare(policy, model, env_id, episodes=1000 if env_id.startswith("Frozen") else 50, seed=seed)
    return {"real return": result.real.mean, "imagined": result.imagined.mean, "fit (s)": seconds}


def blackjack(family: str, seed: int) -> Result:
    model = _fit(_collect("Blackjack-v1", 100_000, seed=seed), family, seed=seed)
    result = compare(lambda obs: int(obs[0] < 17), model, "Blackjack-v1", episodes=50_000, seed=seed)
    gap = abs(result.real.mean - result.imagined.mean)
    return {"real return": result.real.mean, "imagined": result.imagined.mean, "gap": gap}


def ignorance(family: str, seed: int) -> Result:
    """Pendulum with only negative torques in the data: what is flagged, and what extreme actions do."""
    rng = np.random.default_rng(seed)
    data, held_out = (
        _collect("Pendulum-v1", n, policy=lambda _: rng.uniform(-2, 0, 1), seed=seed + n) for n in (10_000, 50_000)
    )
    model = _fit(data, family, seed=seed).with_task(unknown="flag")

    def flagged(obs: np.ndarray, action: np.ndarray) -> float:
        return float(1 - model.sample(obs, action, rng).known.mean())

    extreme = _collect(
        LearnedTransitionVectorEnv(model, 100), 100_000, policy=lambda _: rng.choice([-2.0, 2.0], 1), seed=seed
    )
    space: Any = model.observation_space
    return {
        "held-out flagged": flagged(held_out.obs, held_out.action),
        "untried action flagged": flagged(held_out.obs, np.full_like(held_out.action, 2)),
        "far state flagged": flagged(10 * held_out.obs, held_out.action),
        "extreme steps in the space": float(
            ((extreme.next_obs >= space.low) & (extreme.next_obs <= space.high)).mean()
        ),
    }


def false_alarms(steps: int, seed: int) -> Result:
    """Random CartPole has heavy tails. What is flagged depends on the data alone, so one training step is enough."""
    model = _fit(_collect("CartPole-v1", steps, seed=seed), "density", seed=seed, steps=1)
    held_out = _collect("CartPole-v1", 100_000, seed=seed + 1000)
    known = model.sample(held_out.obs, held_out.action, np.random.default_rng(seed)).known
    return {"held-out steps flagged in 10,000": 10_000 * (1 - known.mean())}


def _breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)


def _legal_breakout(frames: np.ndarray, start: np.ndarray) -> np.ndarray:
    """One paddle in the bottom row, one ball, one trail next to it, and bricks only in their three rows."""
    one_each = (frames[..., :3].sum(axis=(1, 2)) == 1).all(axis=1)
    ball, trail = (np.divmod(batches.flat(frames[..., channel]).argmax(axis=1), 10) for channel in (1, 2))
    bricks = frames[..., 3]
    tidy = frames[:, 9, :, 0].any(axis=1) & ~bricks[:, 0].any(axis=1) & ~bricks[:, 4:].any(axis=(1, 2))
    legal: np.ndarray = one_each & tidy & (np.abs(np.subtract(ball, trail)).max(axis=0) <= 1)
    return legal


def _obstacles() -> gym.Env:
    from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

    env: gym.Env = ImgObsWrapper(FullyObsWrapper(gym.make("MiniGrid-Dynamic-Obstacles-6x6-v0")))
    return gym.wrappers.TimeLimit(env, env.get_wrapper_attr("max_steps"))


def _legal_obstacles(frames: np.ndarray, start: np.ndarray) -> np.ndarray:
    """One agent, three balls, the start's walls, and the goal unless the agent stands on it."""
    wall, ball, goal, player = (frames[..., 0] == kind for kind in (2, 6, 8, 10))
    counts = (player.sum(axis=(1, 2)) == 1) & (ball.sum(axis=(1, 2)) == 3)
    goal_kept = ((goal | player & (start[..., 0] == 8)) == (start[..., 0] == 8)).all(axis=(1, 2))
    legal: np.ndarray = counts & goal_kept & (wall == (start[..., 0] == 2)).all(axis=(1, 2))
    return legal


def symbolic(make: Callable[[], gym.Env], is_legal: Callable[..., np.ndarray], family: str, seed: int) -> Result:
    """Episodes under a random policy, imagined against real."""
    real = _collect(make(), 100_000, seed=seed)
    model, seconds = timed(_fit, real, family, seed=seed)
    imagined = _collect(LearnedTransitionVectorEnv(model, 64), 20_000, seed=seed)

    def by_episode(data: Transitions, values: Any) -> float:
        ended = np.bincount(data.episode, data.terminated | data.truncated) > 0
        return float(np.bincount(data.episode, values)[ended].mean())

    def changed(data: Transitions) -> float:
        return float((data.obs != data.next_obs).any(axis=3).sum(axis=(1, 2)).mean())

    def legal(data: Transitions) -> float:
        return float((np.bincount(data.episode, ~is_legal(data.next_obs, real.obs[0])) == 0).mean())

    return {
        "legal episodes": legal(imagined),
        "legal among real": legal(real),
        "length ratio": by_episode(imagined, None) / by_episode(real, None),
        "changed cells ratio": changed(imagined) / changed(real),
        "imagined return": by_episode(imagined, imagined.reward),
        "real return": by_episode(real, real.reward),
        "fit (s)": seconds,
    }


CASES: dict[str, Case] = {
    "odds-frozenlake-sgan": partial(toy_text, "FrozenLake-v1", "sgan", steps=100_000),
    "odds-frozenlake": partial(toy_text, "FrozenLake-v1", "density"),
    "odds-frozenlake8x8": partial(toy_text, "FrozenLake8x8-v1", "density"),
    "odds-cliff": partial(toy_text, "CliffWalking-v1", "density", is_slippery=True),
    "odds-taxi": partial(toy_text, "Taxi-v4", "density", is_rainy=True),
    **{
        f"jumps-{modes}-modes-{dimensions}d-{family}": partial(jumps, modes, dimensions, family)
        for modes, dimensions in ((2, 1), (3, 1), (3, 2))
        for family in ("density", "sgan")
    },
    "ppo-frozenlake-sgan": partial(agent, "FrozenLake-v1", 100_000, "sgan"),
    "ppo-cartpole-density": partial(agent, "CartPole-v1", 1000, "density"),
    "ppo-cartpole-sgan": partial(agent, "CartPole-v1", 10_000, "sgan"),
    "ppo-pendulum-density": partial(agent, "Pendulum-v1", 2000, "density"),
    "ppo-pendulum-sgan": partial(agent, "Pendulum-v1", 10_000, "sgan"),
    "blackjack": partial(blackjack, "density"),
    "ignorance": partial(ignorance, "density"),
    **{f"false-alarms-cartpole-{steps}": partial(false_alarms, steps) for steps in (1000, 10_000)},
    "symbolic-breakout": partial(symbolic, _breakout, _legal_breakout, "density"),
    "symbolic-obstacles": partial(symbolic, _obstacles, _legal_obstacles, "density"),
    **odds.CASES,
    **estimates.CASES,
}


def run(out: Path, *, rows: Sequence[str] = (), seeds: Sequence[int] = (0, 1, 2), workers: int = 1) -> str:
    """The symbolic rows need `pip install minatar minigrid`, and the lander and Hopper `"gymnasium[box2d,mujoco]"`."""
    return run_cases(CASES, out / "trust.json", rows, seeds, workers)[1]
