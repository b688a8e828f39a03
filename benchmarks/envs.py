"""Steps per second of the native envs on one core, and the success rate of a random policy."""

import time

import numpy as np
from harness import store_result
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm.envs import native_vec_env

N_ENVS = 64

for env_id, n_steps in (("LwmMaze-16x16-v0", 20_000), ("LwmPyramids-v0", 100_000)):
    venv = native_vec_env(make_vec_env(env_id, N_ENVS, seed=0))
    actions = np.random.default_rng(0).integers(venv.action_space.n, size=(n_steps, N_ENVS))
    venv.reset()
    venv.step(actions[0])
    successes = []
    start_time = time.perf_counter()
    for batch in actions:
        _, _, dones, infos = venv.step(batch)
        successes += [infos[index]["is_success"] for index in dones.nonzero()[0]]
    speed = round(actions.size / (time.perf_counter() - start_time))
    store_result(
        "envs", env_id, {"steps_per_second": speed, "episodes": len(successes), "random_success": round(np.mean(successes), 4)}
    )
