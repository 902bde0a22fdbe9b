"""Turn a video into an env. Pass the path of your own clip, or nothing for simulated marble footage."""

import sys

import gymnasium as gym

import worldmodels as wm
from worldmodels.envs.marble import simulated_footage
from worldmodels.evaluation.rollouts import save_rollouts, side_by_side


def main(video=None, **fit_options) -> None:
    data = wm.read_video(video or simulated_footage())
    print(data)

    model = wm.fit(data, "density", seed=0, **fit_options)
    replay = gym.make("SGANMarble-v0", video=video)
    save_rollouts(side_by_side(model, replay), model, "passes.gif", simulated=video is None)
    print("Saved passes.gif: one filmed pass, and three imagined from its start.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
