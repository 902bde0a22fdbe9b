"""Collect transitions, fit an SGAN, check its probabilities and save it."""

import gymnasium as gym

import worldmodels as wm


def main(steps: int = 50_000, fit_steps: int | None = None) -> None:
    real = gym.make("SGANGrid2D-v0")
    data = wm.collect(real, steps, seed=0)
    print(data)

    model = wm.fit(data, "sgan", seed=0, steps=fit_steps)
    print(wm.evaluate(model, real))

    model.save("grid.wm")
    env = gym.make("LearnedTransition-v0", model="grid.wm")  # needs neither the real env nor the data
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step(0)
    print(f"One imagined step: reward {reward}, terminated {terminated}, known {info['known']}")


if __name__ == "__main__":
    main()
