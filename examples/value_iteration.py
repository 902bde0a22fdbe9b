"""Solve a learned FrozenLake exactly, and export the model as a toy-text table."""

import worldmodels as wm


def main(steps: int = 100_000) -> None:
    model = wm.fit(wm.collect("FrozenLake-v1", steps, seed=0), "tabular")
    planner = wm.ValueIteration(model, seed=0)
    print(wm.compare(planner, model, "FrozenLake-v1", episodes=500))
    print("P[0][1] =", planner.P[0][1])


if __name__ == "__main__":
    main()
