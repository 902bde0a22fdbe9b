"""Score a model on transitions that it has not seen, for envs whose dynamics nobody knows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tabulate import tabulate

from worldmodels.data import batches
from worldmodels.data.matching import matched_to
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.diagnosis import (
    FAILED,
    STILLNESS,
    data_warnings,
    forecast_warnings,
    path_warnings,
    step_warnings,
)
from worldmodels.evaluation.features import Features, column_names
from worldmodels.evaluation.free_run import FreeRun, Versus, free_runs
from worldmodels.evaluation.report import Report, warning_lines
from worldmodels.evaluation.two_sample import PATH_STEPS, TwoSample, compare_paths, compare_steps
from worldmodels.model.experience import Stretches
from worldmodels.model.state import State, advance, given_of, log_prob_after, recall
from worldmodels.model.world_model import WorldModel
from worldmodels.scores import distance_from_uniform, energy_score, rank_of_truth

CALIBRATION_BINS = 10
_ROWS, _VALUES_A_PASS = 2000, 1 << 22


@dataclass(frozen=True, repr=False)
class HeldOutReport(Report):
    """Lower is better throughout, except for likelihood and coverage. docs/evaluation.md defines each score."""

    family: str
    rows: int
    energy: Versus
    log_likelihood: float | None  # mean over the steps that the model holds possible
    impossible: float | None  # the share of steps to which it gives no chance
    calibration: Versus
    rank_histogram: list[float]
    reward_error: Versus
    termination_error: Versus
    drift: dict[int, Versus]  # the energy score after that many steps
    free_run: dict[int, FreeRun]  # by horizon; empty unless the observation is a few numbers
    columns: dict[str, Versus]  # the energy score of each named column, in its own units
    step_test: TwoSample | None  # None where there are too few rows
    path_test: TwoSample | None  # also where the logged actions cannot be replayed
    state_coverage: float
    action_coverage: float
    reward_coverage: float
    warnings: list[str]

    def __str__(self) -> str:
        scores = {
            "energy score": self.energy,
            "calibration error": self.calibration,
            "reward error": self.reward_error,
            "termination error": self.termination_error,
            **{f"drift after {steps} step{'s' * (steps > 1)}": score for steps, score in self.drift.items()},
            **{f"error in {name}": score for name, score in self.columns.items()},
        }
        rows = [(name, f"{score.model:.4g}", f"{score.baseline:.4g}") for name, score in scores.items()]
        if self.log_likelihood is not None:
            rows.insert(1, ("log-likelihood", f"{self.log_likelihood:.4g}", ""))
        tests = {"steps": self.step_test, f"{PATH_STEPS}-step paths": self.path_test}
        rows += [(f"{name} told apart (0.5 is never)", f"{test.auc:.2f}", "") for name, test in tests.items() if test]
        coverage = {"states": self.state_coverage, "actions": self.action_coverage, "rewards": self.reward_coverage}
        rows += [(f"{name} covered", f"{share:.2%}", "") for name, share in coverage.items()]
        headers = [f"{self.rows:,} held-out steps", self.family, "nothing changes"]
        table = tabulate(rows, headers, disable_numparse=True, colalign=("left", "right", "right"))
        if self.free_run:
            lines = [
                (steps, f"{run.error:.4g}", f"{run.linear:.4g}", f"{run.covered:.0%}")
                for steps, run in self.free_run.items()
            ]
            headers = ["steps ahead", "free-run error", "linear with lags", "inside the 90% band"]
            table += "\n\n" + tabulate(lines, headers, disable_numparse=True, colalign=["right"] * 4)
        return "\n".join([table, *(warning_lines(self.warnings) or ["No warnings."])])


def evaluate_held_out(
    model: WorldModel, data: Transitions, *, draws: int, rng: np.random.Generator, policy: PolicyRunner | None = None
) -> HeldOutReport:
    if not len(data):
        raise ValueError("The held-out data is empty. Hold some out with data.split(0.1).")
    data = matched_to(model, data, "the held-out data")
    model = model.with_task(unknown="flag")
    data = replace(data, description=replace(data.description, given=model.description.given))
    rows = data[picked := np.sort(rng.permutation(len(data))[:_ROWS])]
    features = Features(rows)
    usual_reward = float(np.median(rows.reward))
    scores: dict[str, list[np.ndarray]] = {}
    step = max(1, _VALUES_A_PASS // (draws * features.size))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        state = recall(model, data, picked[part].repeat(draws), rng) if model.memory or model.replay else None
        for name, values in _one_step(model, state, rows[part], features, draws, usual_reward, rng).items():
            scores.setdefault(name, []).append(values)
    each = {name: np.concatenate(parts) for name, parts in scores.items()}

    def versus(name: str) -> Versus:
        return Versus(float(each[name].mean()), float(each[f"{name} baseline"].mean()))

    log_prob = log_prob_after(model, data, picked) if model.dynamics.has_likelihood else None
    possible = None if log_prob is None else log_prob[np.isfinite(log_prob)]
    names, experience = column_names(data), model.experience
    names = [
        name
        for name in names
        if name not in data.description.obs_names[len(data.description.obs_names) - model.description.given :]
    ]
    by_column = zip(names, each["columns"].mean(axis=0), each["columns baseline"].mean(axis=0), strict=False)
    judged: dict[str, Any] = {
        "energy": versus("energy"),
        "calibration": Versus(distance_from_uniform(each["ranks"]), distance_from_uniform(each["ranks baseline"])),
        "impossible": None if possible is None else 1 - len(possible) / len(rows),
        "state_coverage": float(each["known"].mean()),
    }
    steps, paths = compare_steps(model, Stretches.of(data, _ROWS), rng), compare_paths(model, data, policy, rng)
    drift, free_run = free_runs(model, data, features, rng)
    return HeldOutReport(
        family=model.family,
        rows=len(rows),
        log_likelihood=float(possible.mean()) if possible is not None and len(possible) else None,
        rank_histogram=(np.histogram(each["ranks"], CALIBRATION_BINS, (0, 1))[0] / each["ranks"].size).tolist(),
        reward_error=versus("reward"),
        termination_error=versus("termination"),
        drift=drift,
        free_run=free_run,
        columns={name: Versus(float(ours), float(still)) for name, ours, still in by_column},
        action_coverage=experience.action_coverage,
        reward_coverage=float(
            np.mean((data.reward >= experience.lowest_reward) & (data.reward <= experience.highest_reward))
        ),
        step_test=steps.with_past if steps else None,
        path_test=paths,
        warnings=_warnings(model, len(rows), **judged)
        + step_warnings(steps, FAILED)
        + path_warnings(paths)
        + forecast_warnings(free_run),
        **judged,
    )


def _one_step(
    model: WorldModel,
    state: State | None,
    rows: Transitions,
    features: Features,
    draws: int,
    usual_reward: float,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Each row's scores, for the model and the baseline."""
    obs, action, given = batches.repeat((rows.obs, rows.action, given_of(rows, rows.next_obs)), draws)
    outcome = advance(model, state or State(obs), action, rng, given=given)[0]
    drawn = features(outcome.next_obs).reshape(len(rows), draws, -1)
    real, still = features(rows.next_obs), features(rows.obs)
    # Ranks are taken along random directions, which tests the joint distribution and works for any space.
    directions = rng.standard_normal((features.size, 4))
    jitter = rng.random((len(rows), 4))
    along = [np.round((values - still[:, None]) @ directions, 9) for values in (drawn, real[:, None], still[:, None])]
    ends = outcome.terminated.reshape(len(rows), draws)
    named = len(column_names(rows))
    columns = [batches.as_matrix(b)[:, :named] for b in (outcome.next_obs, rows.next_obs, rows.obs)]
    per_column = columns[0].reshape(len(rows), draws, named).swapaxes(1, 2).reshape(-1, draws, 1)
    return {
        "energy": energy_score(drawn, real),
        "energy baseline": np.linalg.norm(real - still, axis=1),
        "ranks": rank_of_truth(along[0], along[1][:, 0], jitter),
        "ranks baseline": rank_of_truth(along[2].repeat(draws, axis=1), along[1][:, 0], jitter),
        "reward": energy_score(outcome.reward.reshape(len(rows), draws, 1), rows.reward[:, None]),
        "reward baseline": np.abs(rows.reward - usual_reward),
        "termination": energy_score(ends[..., None].astype(float), rows.terminated[:, None].astype(float)),
        "termination baseline": rows.terminated.astype(float),
        "columns": energy_score(per_column, columns[1].reshape(-1, 1)).reshape(len(rows), named),
        "columns baseline": np.abs(columns[1] - columns[2]),
        "known": outcome.known[::draws],
    }


def _warnings(
    model: WorldModel,
    rows: int,
    *,
    energy: Versus,
    calibration: Versus,
    impossible: float | None,
    state_coverage: float,
) -> list[str]:
    warnings = []
    if rows < 100:
        warnings.append(f"only {rows} held-out steps, too few to score the model")
    warnings += data_warnings(model)
    if state_coverage < 0.99:
        warnings.append(f"{1 - state_coverage:.1%} of held-out steps start where the model has no data")
    if impossible and impossible > 0.01:
        warnings.append(f"{impossible:.1%} of held-out steps are impossible according to the model")
    if energy.model >= energy.baseline > 0:
        warnings.append(STILLNESS)
    # A model that is nearly exact ranks the truth oddly, and nobody need care.
    if calibration.model > 0.1 + 1.4 / np.sqrt(rows) and energy.model > 0.02 * energy.baseline:
        warnings.append("the model's spread does not match the data's; its draws are too alike, too wide or off centre")
    return warnings
