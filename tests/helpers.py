"""Small envs and agents that the tests share."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_lwm import WorldModelExtractor

DISCRETE_ALGORITHMS = [PPO, A2C, DQN, QRDQN, TRPO, RecurrentPPO, MaskablePPO]
CONTINUOUS_ALGORITHMS = [SAC, TD3, DDPG, TQC, CrossQ]
ALGORITHMS = DISCRETE_ALGORITHMS + CONTINUOUS_ALGORITHMS


def create_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


OBSERVATION_SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "unbounded float64": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    "channels first": create_image_space(3, 45, 20),
    "channels last": create_image_space(7, 7, 3),
    "grayscale": create_image_space(10, 12),
    "large grayscale": create_image_space(6, 44),
    "color stack": create_image_space(2, 9, 9, 3),
    "float image": spaces.Box(0, 1, (12, 12, 2)),
    "discrete": spaces.Discrete(5, start=1),
    "multi-discrete": spaces.MultiDiscrete([3, 4]),
    "multi-binary": spaces.MultiBinary(5),
    "dict": spaces.Dict(image=create_image_space(8, 8, 1), speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3)),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3),
    "box": spaces.Box(-2, 2, (8,)),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(3),
}


class NoiseEnv(gym.Env):
    """Random observations of any space."""

    def __init__(self, observation_space, action_space, length=7):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)
        self.length = length

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 0.0, self.steps == self.length, False, {}


class ClockEnv(gym.Env):
    """Observes (env_id, episode, step) in one reused array. Even episodes terminate, and odd ones are truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, env_id=0, lengths=(3,)):
        self.lengths = lengths
        self.state = np.array([env_id, -1, 0], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[1:] = self.state[1] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[2] += 1
        episode, step = int(self.state[1]), int(self.state[2])
        is_done = step == self.lengths[episode % len(self.lengths)]
        reward = float(action)
        return (
            self.state.copy() if is_done else self.state,
            reward,
            is_done and episode % 2 == 0,
            is_done and episode % 2 == 1,
            {},
        )


class FunctionEnv(gym.Env):
    """Its observations are ``observe(step, rng)``, in episodes of ten steps."""

    def __init__(self, observation_space, observe, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.observe = observe

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(0, self.np_random), {}

    def step(self, action):
        self.steps += 1
        return self.observe(self.steps, self.np_random), 0.0, self.steps == 10, False, {}


class AllActionsMask(gym.Wrapper):
    def action_masks(self):
        return np.ones(self.action_space.n, dtype=bool)


def create_noise_venv(observation_space, action_space, n_envs=2):
    return DummyVecEnv([lambda: NoiseEnv(observation_space, action_space)] * n_envs)


def create_default_env(algorithm):
    return AllActionsMask(gym.make("CartPole-v1")) if algorithm in DISCRETE_ALGORITHMS else gym.make("Pendulum-v1")


def make_agent(algorithm, env=None, extractor=None, **kwargs):
    """An agent with default settings except for the sizes, so that it trains within 64 steps."""
    env = create_default_env(algorithm) if env is None else env
    if issubclass(algorithm, OffPolicyAlgorithm):
        sizes = dict(learning_starts=40, batch_size=16, buffer_size=500)
    else:
        sizes = dict(n_steps=32) if algorithm is A2C else dict(n_steps=32, batch_size=32)
    policy_kwargs = kwargs.pop("policy_kwargs", {}) | ({"net_arch": [32]} if algorithm in CONTINUOUS_ALGORITHMS else {})
    if extractor is not None:
        policy_kwargs |= dict(features_extractor_class=WorldModelExtractor, features_extractor_kwargs=extractor)
    policy = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    policy += "LstmPolicy" if algorithm is RecurrentPPO else "Policy"
    return algorithm(policy, env, policy_kwargs=policy_kwargs, **(dict(seed=0) | sizes | kwargs))


def flatten_weights(module):
    return th.cat([tensor.flatten().float() for tensor in module.state_dict().values()]).cpu()


class CameraEnv(gym.Env):
    """A red square that the action pushes, and a green goal that is still during an episode, on a gray gradient."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, zoom=1, has_proprioception=False):
        self.zoom, self.has_proprioception = zoom, has_proprioception
        image = create_image_space(48 * zoom, 48 * zoom, 3)
        self.observation_space = spaces.Dict(camera=image, joints=spaces.Box(0, 48, (2,))) if has_proprioception else image

    def observe(self):
        image = np.tile(np.arange(100, 148, dtype=np.uint8)[:, None, None], (1, 48, 3))
        for (row, column), color in ((self.goal, (0, 255, 0)), (self.position, (255, 0, 0))):
            image[row : row + 4, column : column + 4] = color
        image = image.repeat(self.zoom, axis=0).repeat(self.zoom, axis=1)
        return {"camera": image, "joints": np.float32(self.position)} if self.has_proprioception else image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.goal), self.steps = self.np_random.integers(44, size=(2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.steps = np.clip(self.position + np.rint(3 * action).astype(int), 0, 44), self.steps + 1
        return self.observe(), -np.abs(self.position - self.goal).sum() / 48, False, self.steps == 20, {}
