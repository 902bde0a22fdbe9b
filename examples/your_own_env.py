"""Model an unregistered env with a Dict observation, ask how far to trust the model, and act in the real env."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import worldmodels as wm


class Shop(gym.Env):
    """Order 1 to 4 crates a day. Demand is random, and higher when it is warm."""

    observation_space = spaces.Dict({"stock": spaces.Discrete(11), "warmth": spaces.Box(0, 1, (1,))})
    action_space = spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.warmth = 5, self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        stock = min(10, self.stock + action)
        sold = min(stock, self.np_random.binomial(5, 0.2 + 0.6 * self.warmth))
        self.stock, self.warmth = stock - sold, np.clip(self.warmth + self.np_random.normal(0, 0.1), 0, 1)
        return self.observe(), float(sold - 0.5 * action - 0.1 * self.stock), False, False, {}

    def observe(self):
        return {"stock": self.stock, "warmth": np.array([self.warmth], np.float32)}


def main(steps: int = 20_000, agent_steps: int = 100_000, fit_steps: int | None = None) -> None:
    real = gym.wrappers.TimeLimit(Shop(), 30)
    data, held_out = wm.collect(real, steps, seed=0).split(0.1, seed=0)
    model = wm.fit(data, seed=0, steps=fit_steps)
    print(wm.evaluate(model, held_out))

    agent = wm.train_agent(model, steps=agent_steps, seed=0)
    print(wm.compare(agent, model, real))

    # SB3 counts actions from 0 and this env from 1. RawAgent translates.
    obs, _ = real.reset(seed=0)
    print("Crates to order:", wm.RawAgent(agent, model).predict(obs, deterministic=True)[0])


if __name__ == "__main__":
    main()
