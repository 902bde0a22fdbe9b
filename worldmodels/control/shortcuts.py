"""Ways to spare an SB3 agent work while it trains. They leave no trace on the agent."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnvWrapper

from worldmodels.data import batches
from worldmodels.training.torch_state import HAS_BFLOAT16


class BatchedBootstrap(VecEnvWrapper):
    """Adds the value of the final state to the reward of each truncated step, while `agent` is set.

    SB3's on-policy loop does the same with one network call for each, and short rollouts end by the dozen.
    """

    agent: Any = None

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, reward, ended, infos = self.venv.step_wait()
        cut = [row for row in np.flatnonzero(ended).tolist() if infos[row]["TimeLimit.truncated"]]
        if cut and self.agent is not None:
            finals = batches.map_leaves(
                lambda *rows: np.stack(rows), *(infos[row]["terminal_observation"] for row in cut)
            )
            with torch.no_grad():
                values = self.agent.policy.predict_values(self.agent.policy.obs_to_tensor(finals)[0])
            reward[cut] += self.agent.gamma * values[:, 0].cpu().numpy()
            for row in cut:
                infos[row]["TimeLimit.truncated"] = False
        return obs, reward, ended, infos


@contextlib.contextmanager
def shortcuts(agent: BaseAlgorithm, env: BatchedBootstrap) -> Iterator[None]:
    """For a plain actor-critic: batched bootstraps, and hidden layers in bfloat16 on a CPU that has it."""
    policy = agent.policy
    if not isinstance(policy, ActorCriticPolicy) or hasattr(policy, "lstm_actor"):
        yield
        return
    hidden, env.agent = policy.mlp_extractor, agent
    if HAS_BFLOAT16:
        halved = torch.autocast("cpu", torch.bfloat16)(hidden.forward)
        vars(hidden)["forward"] = lambda features: tuple(part.float() for part in halved(features))
    try:
        yield
    finally:
        env.agent = None
        vars(hidden).pop("forward", None)
