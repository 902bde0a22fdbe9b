"""The paper's marble experiment, on simulated footage, judged by a tracker."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from worldmodels.benchmarks.runner import Job, Result, choose, failures, grouped, run_jobs, summary, table, timed
from worldmodels.benchmarks.scaling import peak_gigabytes
from worldmodels.benchmarks.tracker import Tracker, Verdict
from worldmodels.data.readers.video import read_video
from worldmodels.data.transitions import Transitions
from worldmodels.drawing import save_figure
from worldmodels.envs.marble import simulated_footage
from worldmodels.envs.marble_scene import MarbleScene
from worldmodels.evaluation.rollouts import save_rollouts
from worldmodels.fitting import fit
from worldmodels.model.rollout import Rollout
from worldmodels.model.state import State
from worldmodels.model.world_model import WorldModel, load_model

FAMILIES = ("sgan", "density", "gp-wgan", "deterministic")


class Clip(NamedTuple):
    scene: MarbleScene
    transitions: int


CLIPS = {
    "paper": Clip(MarbleScene(), 22_427),
    # Half the footage, in another format, with a smaller, bright marble on a dark floor and the odds reversed.
    "other": Clip(
        MarbleScene(
            passes=650,
            up_share=0.3,
            radius=0.045,
            marble_colour=(250, 220, 120),
            floor_colour=(50, 70, 100),
            size=(160, 120),
            seed=1,
        ),
        11_213,
    ),
}


def footage(clip: str, transitions: int | None) -> tuple[Transitions, Transitions]:
    """The first passes, to learn from, and the later ones, held out."""
    data = read_video(simulated_footage(CLIPS[clip].scene))
    count = transitions or CLIPS[clip].transitions
    return data[:count], data[data.episode > data.episode[count]]


def real_passes(data: Transitions) -> list[tuple[np.ndarray, bool]]:
    rows = np.split(np.arange(len(data)), np.flatnonzero(np.diff(data.episode)) + 1)
    return [
        (np.concatenate([data.obs[r[:1], ..., -1], data.next_obs[r, ..., -1]]), data.terminated[r[-1]]) for r in rows
    ]


def imagined_passes(model: WorldModel, starts: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, bool]]:
    """Each pass's newest frames, and whether the model ended it. A step with no ground in the data is no end."""
    frames, terminated = [[start[..., -1]] for start in starts], np.zeros(len(starts), bool)
    for turn, outcome in Rollout.starting_at(model, State(starts), steps=None).run(lambda turn: 0 * turn.rows, rng):
        for row, frame in zip(turn.rows, outcome.next_obs[..., -1].copy(), strict=True):
            frames[row].append(frame)
        terminated[turn.rows] = outcome.terminated & outcome.known
    return list(zip(map(np.stack, frames), terminated.tolist(), strict=True))


def measure(
    clip: str, family: str, seed: int, transitions: int | None, passes: int, out: str, **options: Any
) -> Result:
    data, held_out = footage(clip, transitions)
    model, seconds = timed(fit, data, family, seed=seed, progress=False, **options)
    peak = peak_gigabytes()
    model.save(_model_path(Path(out), clip, family, seed))
    tracker, rng = Tracker(CLIPS[clip].scene, data.obs[::20, ..., -1]), np.random.default_rng(seed)
    starts = held_out.obs[held_out.is_start]

    def judged(episodes: list[tuple[np.ndarray, bool]]) -> list[Verdict]:
        return [tracker.judge(*episode) for episode in episodes]

    real = judged(real_passes(data))
    imagined = judged(imagined_passes(model, starts[np.arange(passes) % len(starts)], rng))
    from_one = judged(imagined_passes(model, starts[:1].repeat(100, axis=0), rng))
    return {
        "valid": _share(imagined, "up", "down"),
        "up": _share([v for v in imagined if v.direction != "invalid"], "up"),
        "real_valid": _share(real, "up", "down"),
        "real_up": _share([v for v in real if v.direction != "invalid"], "up"),
        "contrast": _contrast(imagined) / _contrast(real),
        "directions_from_one_start": len({verdict.direction for verdict in from_one} - {"invalid"}),
        "faults": dict(Counter(verdict.reason for verdict in imagined if verdict.reason)),
        "fit_seconds": seconds,
        "peak_gb": peak,
    }


def run(
    out: Path,
    *,
    rows: Sequence[str] = (),
    families: Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    transitions: int | None = None,
    passes: int = 1000,
    workers: int = 1,
    **options: Any,
) -> str:
    clips, names = choose(rows, CLIPS, "clip"), choose(families, FAMILIES, "family")
    shared = {"transitions": transitions, "passes": passes, "out": str(out), **options}
    jobs = [Job(measure, {"clip": c, "family": f, "seed": s} | shared) for c in clips for f in names for s in seeds]
    results = run_jobs(jobs, out / "marble.json", workers=workers)
    paths = {family: _model_path(out, clips[0], family, seeds[0]) for family in names}
    if models := {family: load_model(path) for family, path in paths.items() if path.exists()}:
        draw(models, footage(clips[0], transitions)[1], out)
    columns = {"valid": ".1%", "up": ".3f", "real_up": ".3f", "contrast": ".0%", "directions_from_one_start": ".0f"}
    columns |= {"fit_seconds": ".0f", "peak_gb": ".2f"}
    lines = [
        [*key, *(summary(runs, name, form) for name, form in columns.items())]
        for key, runs in grouped(results, "clip", "family").items()
    ]
    headers = ["simulated clip", "family", "valid", "up", "up in the footage", "contrast", "ways from one start"]
    return table(lines, [*headers, "fit (s)", "peak so far (GB)"]) + failures(results)


def draw(models: dict[str, WorldModel], held_out: Transitions, out: Path) -> None:
    """The paper's figure of one real pass and several imagined ones from its start, and the same as a GIF."""
    real, rng = real_passes(held_out)[0][0], np.random.default_rng(0)
    strips = [("footage\n(simulated)", real)]
    for family, model in models.items():
        strips += [(family, frames) for frames, _ in imagined_passes(model, held_out.obs[:1].repeat(3, axis=0), rng)]
    figure = Figure(figsize=(11, 0.8 * len(strips)), layout="constrained")
    for ax, (label, frames) in zip(figure.subplots(len(strips)), strips, strict=True):
        shown = frames[np.arange(0, 24, 2).clip(max=len(frames) - 1)]
        ax.imshow(np.hstack(list(shown)), cmap="gray", vmin=0, vmax=255)
        ax.set(xticks=[], yticks=[])
        ax.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    save_figure(figure, out / "marble.png")
    episodes = [frames[..., None] for _, frames in strips[:4]]
    save_rollouts(episodes, next(iter(models.values())), out / "marble.gif", simulated=True)


def _model_path(out: Path, clip: str, family: str, seed: int) -> Path:
    return out / "models" / f"marble-{clip}-{family}-{seed}.wm"


def _share(verdicts: list[Verdict], *directions: str) -> float | None:
    return sum(verdict.direction in directions for verdict in verdicts) / len(verdicts) if verdicts else None


def _contrast(verdicts: list[Verdict]) -> float:
    return float(np.mean([verdict.contrast for verdict in verdicts if verdict.contrast] or [0.0]))
