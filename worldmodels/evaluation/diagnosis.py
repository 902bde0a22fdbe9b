"""What is wrong with a model, in plain sentences."""

import dataclasses

import gymnasium as gym
import numpy as np

from worldmodels.evaluation.free_run import FreeRun
from worldmodels.evaluation.two_sample import PATH_STEPS, StepTest, TwoSample, compare_steps
from worldmodels.model.world_model import WorldModel

FAILED, FAILED_BADLY = 0.6, 0.7  # a classifier's AUC
_PAST_MATTERS = 0.05  # what seeing the past adds to that
_FEW = 30  # fewer events than this are too few to learn from
STILLNESS = "the model predicts no better than 'nothing changes'"
AIMLESS = (
    "every real step paid the same and none ended an episode, so the model shows no action to be better than another; "
    "add data that reaches the goal, or shape the reward"
)


class ModelWarning(UserWarning):
    """A model is plainly wrong about its own data."""


def self_check(model: WorldModel, rng: np.random.Generator) -> StepTest | None:
    """The model against the logged steps that it carries."""
    logged = dataclasses.replace(model, reward_fn=None, termination_fn=None, unknown="flag")
    return compare_steps(logged, stretches, rng) if (stretches := model.experience.stretches) else None


def gross_faults(test: StepTest | None) -> list[str]:
    return step_warnings(test, FAILED_BADLY) + [STILLNESS] * bool(test and test.relative_error > 1.05)


def lacks_a_goal(model: WorldModel) -> bool:
    """Whether the data has yet to show anything worth seeking. If nothing ever pays, not even an end matters."""
    return is_aimless(model) or model.experience.lowest_reward == model.experience.highest_reward == 0


def is_aimless(model: WorldModel) -> bool:
    experience = model.experience
    return experience.lowest_reward == experience.highest_reward and not experience.terminations


def step_warnings(test: StepTest | None, level: float) -> list[str]:
    if test is None:
        return []
    past, present = test.with_past, test.without_past
    # Hidden state spoils every long rollout, so it takes less to be warned of.
    if not test.remembers and past.exceeds(FAILED) and past.auc > present.auc + _PAST_MATTERS:
        return [
            f"earlier steps foretell the model's errors in {past.giveaways} (a classifier's AUC is {past.auc:.2f}), so "
            "the observation does not hold the whole state; log what is hidden, or fit with memory=True"
        ]
    worst = max(past, present, key=lambda each: each.auc)
    return [_told_apart("steps", worst) + "; more data or longer training may help"] if worst.exceeds(level) else []


def path_warnings(test: TwoSample | None) -> list[str]:
    if test is None or not test.exceeds(FAILED):
        return []
    return [_told_apart(f"{PATH_STEPS}-step paths", test) + "; do not trust long rollouts"]


def forecast_warnings(runs: dict[int, FreeRun]) -> list[str]:
    """Forecasts from nearby steps err alike, so only a wide gap is more than chance."""
    judged, warnings = {steps: run for steps, run in runs.items() if run.origins >= 100}, []
    if worse := [
        steps for steps, run in judged.items() if run.error > 1.5 * run.linear > 0.03 * runs[max(runs)].linear
    ]:
        run = runs[worse[-1]]
        warnings.append(
            f"a linear model with lags forecasts {worse[-1]} step(s) ahead better, with an error of "
            f"{run.linear:.3g} against {run.error:.3g}; try memory=True, or more data"
        )
    if narrow := [steps for steps, run in judged.items() if run.covered < 0.7 and run.error > 0.1 * run.linear]:
        warnings.append(
            f"the 90% band holds only {runs[narrow[0]].covered:.0%} of real values {narrow[0]} step(s) ahead; "
            "add data like this to the fit"
        )
    return warnings


def data_warnings(model: WorldModel) -> list[str]:
    """What the training data was short of."""
    experience, space, warnings = model.experience, model.action_space, []
    for count, what in ((experience.rewarded, "rewarded step"), (experience.terminations, "termination")):
        if 0 < count < _FEW:
            warnings.append(f"only {count} {what}{'s' * (count > 1)} in the training data")
    if experience.lowest_reward == experience.highest_reward == 0:
        warnings.append("no rewarded steps in the training data; collect with a better policy, or use with_task")
    elif is_aimless(model):
        warnings.append(AIMLESS)
    if isinstance(space, gym.spaces.Discrete):
        labels = next((model.description.labels.get(name) for name in model.description.action_names), None)
        for index in np.flatnonzero(experience.action_counts < _FEW)[:10].tolist():
            count, action = experience.action_counts[index], space.start + index
            name = repr(labels[action]) if labels else action
            how_often = {0: "never tried", 1: "tried only once"}.get(count, f"tried only {count} times")
            warnings.append(f"action {name} {how_often}")
    elif experience.action_coverage < 0.8:
        warnings.append(f"the actions tried span only {experience.action_coverage:.0%} of their range")
    return warnings


def _told_apart(what: str, test: TwoSample) -> str:
    return f"a classifier tells real {what} from imagined ones (its AUC is {test.auc:.2f}) by {test.giveaways}"
