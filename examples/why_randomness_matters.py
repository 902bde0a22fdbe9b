"""The same planner in a deterministic net and in an SGAN, scored in the real, slippery world.

The deterministic net never slips, so its plan hugs the pit and promises more than it gets.
"""

import gymnasium as gym

import worldmodels as wm


def main(steps: int = 100_000, fit_steps: int | None = None) -> None:
    real = gym.make("SGANGrid2D-v0")
    data = wm.collect(real, steps, seed=0)
    for family in ("deterministic", "sgan"):
        model = wm.fit(data, family, seed=0, steps=fit_steps)
        print(f"\nPlanned in the {family} model")
        print(wm.compare(wm.ValueIteration(model, seed=0), model, real, episodes=1000))


if __name__ == "__main__":
    main()
