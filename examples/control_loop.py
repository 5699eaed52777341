"""Steps a simulated arm and its policy network inside one Numba loop, and times the policy's calls."""

import time

import numba
import numpy as np

import monotensor as mt
from monotensor import nn

JOINTS, OBSERVED, TICK = 6, 17, 0.002  # each joint's angle and speed, and a target for all but the last


def policy_network() -> nn.Module:
    mt.random.seed(0)
    hidden = nn.Linear(OBSERVED, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, JOINTS))


@numba.njit
def simulate(observation: np.ndarray, torque: np.ndarray) -> None:
    """One tick of six damped, sprung joints."""
    for joint in range(JOINTS):
        angle, speed = observation[0, joint], observation[0, JOINTS + joint]
        speed += TICK * (torque[0, joint] - 4 * angle - 0.5 * speed)
        observation[0, joint], observation[0, JOINTS + joint] = angle + TICK * speed, speed


def closed_loop(fast: mt.Specialized) -> numba.core.dispatcher.Dispatcher:
    policy = fast.njit

    @numba.njit
    def roll_out(observation: np.ndarray, torque: np.ndarray, steps: int) -> None:
        for _ in range(steps):
            policy(observation, out=torque)
            simulate(observation, torque)

    return roll_out


def main(steps: int = 200_000) -> None:
    model = policy_network()
    roll_out = closed_loop(mt.specialize(model, mt.Spec((1, OBSERVED))))
    start = np.linspace(-1, 1, OBSERVED, dtype=np.float32)[None]
    observation, expected, torque = start.copy(), start.copy(), np.empty((1, JOINTS), np.float32)

    roll_out(observation, torque, 200)
    for _ in range(200):
        simulate(expected, model(mt.tensor(expected)).numpy())
    np.testing.assert_allclose(observation, expected, atol=1e-5)
    print("200 steps agree with the eager model")

    times = []
    for _ in range(5):
        observation, began = start.copy(), time.perf_counter()
        roll_out(observation, torque, steps)
        times.append((time.perf_counter() - began) / steps)
    print(f"{1e6 * np.median(times):.3f} µs a step, policy and simulation together, over {steps:,} steps")


if __name__ == "__main__":
    main()
