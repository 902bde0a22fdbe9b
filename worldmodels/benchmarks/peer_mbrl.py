"""Times mbrl-lib on flat transitions. It runs as a script in the peer's own Python, so it imports nothing of ours.

Usage: python peer_mbrl.py DATA.npz RUNS. It prints one line of JSON.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch


def main(path: str, runs: int) -> dict[str, Any]:
    from mbrl import models
    from mbrl.util import common, replay_buffer

    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = dict(np.load(path))
    obs, action = data["obs"], data["action"]
    network = models.GaussianMLP(obs.shape[1] + action.shape[1], obs.shape[1] + 1, "cpu", num_layers=3, hid_size=128)
    model = models.OneDTransitionRewardModel(network, target_is_delta=True, normalize=True, learned_rewards=True)
    buffer = replay_buffer.ReplayBuffer(len(obs) + 1, obs.shape[1:], action.shape[1:], rng=np.random.default_rng(0))
    buffer.add_batch(obs, action, data["next_obs"], data["reward"], data["terminated"], data["truncated"])
    trainer = models.ModelTrainer(model, optim_lr=1e-3, weight_decay=1e-5)

    model.update_normalizer(buffer.get_all())
    trainer.train(*common.get_basic_buffer_iterators(buffer, 256, 0.1, shuffle_each_epoch=True), num_epochs=2)
    result: dict[str, Any] = {}

    def never_ends(action: torch.Tensor, next_obs: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(next_obs), 1, dtype=torch.bool)

    spaces = type("Spaces", (), {"observation_space": None, "action_space": None})
    env = models.ModelEnv(spaces, model, never_ends, generator=torch.Generator().manual_seed(0))
    for batch, steps in ((1, 500), (256, 150)):  # about 50 ms a run
        state, best = env.reset(obs[:batch]), np.inf
        for _ in range(runs):
            start = time.perf_counter()
            for _ in range(steps):
                env.step(action[:batch], dict(state), sample=True)
            best = min(best, (time.perf_counter() - start) / steps)
        result[f"rate_{batch}"] = batch / best
    return result


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]))))
