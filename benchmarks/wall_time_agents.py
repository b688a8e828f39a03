"""
The child process of wall_time.py. Each agent imports only its own library, since the import counts toward its time.

The settings of SAC and CrossQ are the Zoo's for MuJoCo, and those of DroQ and SimBa are from SBX's README.
"""

import json
import sys
import time
from collections.abc import Callable

from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

EVALUATION_INTERVAL, N_EPISODES, MAX_STEPS = 2500, 10, 1_000_000
CROSSQ_OPTIONS = dict(
    learning_rate=1e-3, learning_starts=5000, policy_delay=3, policy_kwargs=dict(net_arch=dict(pi=[256, 256], qf=[2048, 2048]))
)

type Setup = tuple[BaseAlgorithm, list[BaseCallback]]


def create_ours(venv: VecEnv, seed: int) -> Setup:
    from sb3_lwm import ImaginationCallback

    return PPO("MlpPolicy", venv, seed=seed), [ImaginationCallback()]


def create_sac(venv: VecEnv, seed: int) -> Setup:
    return SAC("MlpPolicy", venv, learning_starts=10_000, seed=seed), []


def create_crossq(venv: VecEnv, seed: int) -> Setup:
    from sb3_contrib import CrossQ

    return CrossQ("MlpPolicy", venv, seed=seed, **CROSSQ_OPTIONS), []


def create_sbx_crossq(venv: VecEnv, seed: int) -> Setup:
    import sbx

    return sbx.CrossQ("MlpPolicy", venv, seed=seed, **CROSSQ_OPTIONS), []


def create_sbx_droq(venv: VecEnv, seed: int) -> Setup:
    import sbx

    options = dict(gradient_steps=20, policy_delay=20, policy_kwargs=dict(dropout_rate=0.01, layer_norm=True))
    return sbx.SAC("MlpPolicy", venv, learning_starts=10_000, seed=seed, **options), []


def create_sbx_simba(venv: VecEnv, seed: int) -> Setup:
    import optax
    import sbx

    policy_kwargs = dict(optimizer_class=optax.adamw, net_arch=dict(pi=[128], qf=[256, 256]), n_critics=2)
    venv = VecNormalize(venv, norm_reward=False)
    return sbx.TQC("SimbaPolicy", venv, learning_starts=10_000, policy_kwargs=policy_kwargs, seed=seed), []


AGENTS: dict[str, Callable[[VecEnv, int], Setup]] = {
    "ours": create_ours,
    "SAC": create_sac,
    "contrib CrossQ": create_crossq,
    "sbx CrossQ": create_sbx_crossq,
    "sbx DroQ": create_sbx_droq,
    "sbx SimBa": create_sbx_simba,
}


class StopAtThreshold(BaseCallback):
    """Evaluates at regular steps and at the timeout, with the clock paused."""

    def __init__(self, venv: VecEnv, threshold: float, start_time: float, timeout: float) -> None:
        super().__init__()
        self.venv, self.threshold, self.start_time, self.timeout = venv, threshold, start_time, timeout
        self.curve: list[tuple[int, int, int]] = []

    def _on_step(self) -> bool:
        seconds = time.time() - self.start_time
        if self.num_timesteps % EVALUATION_INTERVAL and seconds < self.timeout:
            return True
        sync_envs_normalization(self.training_env, self.venv)
        mean_return = evaluate_policy(self.model, self.venv, N_EPISODES)[0]
        self.curve.append((self.num_timesteps, round(seconds), round(mean_return)))
        self.start_time = time.time() - seconds
        return mean_return < self.threshold and seconds < self.timeout


def time_agent(
    agent_name: str, env_id: str, seed: int, evaluation_seed: int, threshold: float, start_time: float, timeout: float
) -> dict:
    agent, callbacks = AGENTS[agent_name](make_vec_env(env_id, seed=seed), seed)
    venv = make_vec_env(env_id, N_EPISODES, evaluation_seed)
    if agent.get_vec_normalize_env() is not None:
        venv = VecNormalize(venv, training=False, norm_reward=False)
    evaluation = StopAtThreshold(venv, threshold, start_time, timeout)
    agent.learn(MAX_STEPS, [*callbacks, evaluation])
    steps, seconds, final = evaluation.curve[-1]
    return {"reached": final >= threshold, "seconds": seconds, "steps": steps, "final": final, "curve": evaluation.curve}


if __name__ == "__main__":
    print(json.dumps(time_agent(**json.loads(sys.argv[1]))))
