"""From a plant's CSV to a forecast with bands, and on to a controller. The log here is of a simulated house."""

import numpy as np

import worldmodels as wm


def write_log(path, hours=1440):
    """The walls store heat, and nobody logs their temperature."""
    rng, indoor, walls, rows = np.random.default_rng(0), 24.0, 24.0, []
    weather = 31 + np.convolve(rng.normal(size=hours + 47), np.ones(48) / 3, "valid")
    for hour, cooling in enumerate(rng.uniform(0, 5, hours // 3).repeat(3)):
        outdoor = weather[hour] - 5 * np.cos((hour - 3) * np.pi / 12)
        rows.append((hour % 24, indoor + 0.05 * rng.normal(), cooling, outdoor))
        indoor += 0.3 * (walls - indoor) + 0.08 * (outdoor - indoor) - 0.25 * cooling + 0.05 * rng.normal()
        walls += 0.06 * (indoor - walls) + 0.02 * (outdoor - walls)
    np.savetxt(path, rows, "%.3f", ",", header="hour,indoor,cooling,outdoor", comments="")


def comfort(obs, action, next_obs):
    return -np.square(next_obs[:, 0] - 23) - 0.05 * action[:, 0]


def main(fit_steps=None, hours=48):
    write_log("house.csv")
    log = wm.read_table("house.csv", obs="indoor", action="cooling", given=["outdoor", "hour"])
    train, test = log[:1100], log[1100:]
    model = wm.fit(train, seed=0, steps=fit_steps)  # finds by itself that the past matters
    print(wm.evaluate(model, test))

    past, future = test[:100], test[100:148]
    forecast = model.forecast(past, future.action, given=future.next_obs[:, 1:], seed=0)
    forecast.plot("forecast.png", truth=future)
    print(forecast)

    task = model.with_task(reward_fn=comfort)
    controller, env = wm.MPC(task, horizon=8, seed=0), wm.LearnedTransitionEnv(task)
    (obs, _), state, temperatures = env.reset(seed=0), None, []
    for _ in range(hours):
        action, state = controller.predict(obs, state)  # `state` is its memory of the hours so far
        obs = env.step(action)[0]
        temperatures.append(obs[0])
    print(f"Under MPC the imagined room settles at {np.mean(temperatures[-24:]):.1f} °C, for a set point of 23.")


if __name__ == "__main__":
    main()
