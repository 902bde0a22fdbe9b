"""Balance CartPole on 500 real steps, with an unmodified PPO."""

import worldmodels as wm


def main(real_steps: int = 500, imagined_steps: int | None = None, fit_steps: int | None = None) -> None:
    result = wm.dyna(
        "auto",
        "CartPole-v1",
        real_steps=real_steps,
        imagined_steps=imagined_steps,
        model_options={"steps": fit_steps},
        seed=0,
    )
    print(*result.rounds, sep="\n")
    print(wm.compare(result.agent, result.model, "CartPole-v1", episodes=10))


if __name__ == "__main__":
    main()
