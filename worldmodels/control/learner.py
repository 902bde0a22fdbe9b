"""The part of a Dyna round that takes no real steps: the model and the agent both go on training."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from worldmodels.control.agents import AgentTrainer, branching_from
from worldmodels.control.champion import Champion
from worldmodels.control.disagreement import Disagreement
from worldmodels.control.dyna_result import DynaResult, Round
from worldmodels.control.rounds import Plan
from worldmodels.control.uncertainty import CutOff, curious
from worldmodels.data.policies import RawAgent
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.diagnosis import lacks_a_goal
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT
from worldmodels.families import FAMILIES
from worldmodels.fitting import refit
from worldmodels.model.state import recall
from worldmodels.model.world_model import WorldModel

_MOST_MADE_UP = 8  # rounds of training that the new agent of a resumed run gets at once


@dataclass(frozen=True)
class Learner:
    trainer: AgentTrainer
    family: str
    model_options: dict[str, Any]
    plan: Plan
    rollout_length: int
    champion: Champion = field(default_factory=Champion)
    disagreement: Disagreement = field(default_factory=Disagreement)

    def improve(self, last: DynaResult | None, data: Transitions, real_return: float | None, seed: int) -> DynaResult:
        (fit_seed, agent_seed, score_seed), number = spawn_seeds(seed, 3), self.plan.number(len(data))
        model = self._refitted(last.model if last else None, data, number, fit_seed)
        # Half of the branches begin in the latest quarter of the data, since the agent will be near it.
        rows = np.r_[: len(data), np.arange(len(data) * 3 // 4, len(data)).repeat(2)]
        explores = lacks_a_goal(model)
        has_found_goal = last and lacks_a_goal(last.model) and not explores
        # Where episodes end, an agent clings to the first way of staying alive that a poor model showed it.
        if has_found_goal or (data.terminated.any() and self.plan.starts_afresh(number)):
            self.trainer.forget()
        agent = self.trainer.train(
            curious(model) if explores else model,
            self.plan.imagined_steps * (1 if last else min(number, _MOST_MADE_UP)),
            agent_seed,
            later=self.plan.imagined_steps * max(0, self.plan.rounds - number),
            max_episode_steps=min(self.rollout_length, model.time_limit or DEFAULT_TIME_LIMIT),
            start_fn=branching_from(recall(model, data, rows, np.random.default_rng(fit_seed)), model),
            horizon=self.plan.horizon(len(data), can_end=bool(data.terminated.any())),
            cut_off=None if explores else self._cut_off(model, data, fit_seed),
        )
        worst = np.bincount(data.episode, data.reward).min()
        best, imagined_return = self.champion.consider(agent, model, worst, score_seed)
        summary = Round(len(data), real_return, imagined_return)
        for name, value in summary._asdict().items():
            if value is not None:
                agent.logger.record(f"dyna/{name}", value)
        agent.logger.dump(agent.num_timesteps)
        return DynaResult(data, model, RawAgent(best, model), [*(last.rounds if last else []), summary])

    def _cut_off(self, model: WorldModel, data: Transitions, seed: int) -> CutOff:
        """A doubtful step counts as an average logged one, which pays only while the agent is no better than its log.

        Where episodes end, an agent in trouble would escape its end by such steps, so they never pay.
        """
        if suits := Disagreement.suits(model):
            steps = data.obs, data.action, data.next_obs
            self.disagreement.learn(model, *steps, updates=self.plan.ensemble_updates, seed=seed)
        reward = min(data.reward.mean(), 0 if data.terminated.any() else np.inf)
        return CutOff(reward, data.terminated.mean(), self.disagreement if suits else None)

    def _refitted(self, last: WorldModel | None, data: Transitions, number: int, seed: int) -> WorldModel:
        """The test for memory is made again whenever the data has doubled."""
        options = self.model_options
        if last is not None and not FAMILIES[last.family].accumulates:
            memory = "auto" if number.bit_count() == 1 else last.memory is not None
            options = {"steps": self.plan.model_updates, "memory": memory} | options
        return refit(data, last, self.family, seed=seed, **options)
