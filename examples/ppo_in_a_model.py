"""Train PPO on CartPole without letting it touch the real env: 1,000 random steps are all that the model sees."""

from stable_baselines3 import PPO

import worldmodels as wm


def main(agent_steps: int = 250_000, fit_steps: int | None = None) -> None:
    model = wm.fit(wm.collect("CartPole-v1", 1000, seed=0), seed=0, steps=fit_steps)

    # Many envs and large batches suit a model, whose cost is nearly the same for 1 copy and for 64.
    env = wm.make_sb3_env(model, n_envs=64)
    agent = PPO("MlpPolicy", env, n_steps=64, batch_size=512, n_epochs=6, learning_rate=1e-3, seed=0, device="cpu")
    agent.learn(agent_steps)

    print(wm.compare(agent, model, "CartPole-v1", episodes=20))


if __name__ == "__main__":
    main()
