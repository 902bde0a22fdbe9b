"""Step learned envs in Ray's workers, and spread a benchmark over them. It needs `pip install ray`."""

import os
from pathlib import Path

import joblib
import ray
from ray.util.joblib import register_ray

import worldmodels as wm
from worldmodels.benchmarks import fidelity


@ray.remote
def imagined_length(model, seed):
    data = wm.collect(wm.LearnedTransitionEnv(model), 2000, seed=seed)
    return os.getpid(), round(len(data) / int(data.is_start.sum()), 1)


def main() -> None:
    ray.init(address="local", num_cpus=2, include_dashboard=False)  # for a cluster, pass its address instead
    model = wm.fit(wm.collect("CartPole-v1", 2000, seed=0), seed=0)
    print("(worker, mean episode length):", ray.get([imagined_length.remote(model, seed) for seed in range(4)]))

    register_ray()
    with joblib.parallel_config(backend="ray"):
        print(fidelity.run(Path("results"), rows=["1d-5-vector"], families=["density"], workers=2))


if __name__ == "__main__":
    main()
