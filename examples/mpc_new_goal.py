"""Plan in a learned Pendulum: first for its own reward, then for a goal that the data never rewarded."""

import numpy as np

import worldmodels as wm


def spin(obs, action, next_obs):
    return -np.abs(next_obs[:, 2] - 5)  # turn anticlockwise at 5 radians a second


def main(episodes: int = 5, fit_steps: int | None = None, **planner_options) -> None:
    model = wm.fit(wm.collect("Pendulum-v1", 2000, seed=0), seed=0, steps=fit_steps)
    for name, task in {"Stand up": model, "Spin": model.with_task(reward_fn=spin)}.items():
        print(name)
        print(wm.compare(wm.MPC(task, seed=0, **planner_options), task, "Pendulum-v1", episodes=episodes))


if __name__ == "__main__":
    main()
