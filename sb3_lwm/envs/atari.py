"""Atari through ale-py's threaded vector env, with the preprocessing of SB3's AtariWrapper."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lwm.envs.atari_wrapper import get_atari_settings
from sb3_lwm.sb3.base_vec_env import BatchedVecEnv, build_terminal_info, pop_reset_arguments

_FORWARDED_SETTINGS = ("game", "repeat_action_probability", "full_action_space", "continuous", "continuous_action_threshold")
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "mode": [None],
    "difficulty": [None],
    "obs_type": ["rgb", "grayscale"],
    "sound_obs": [False],
}
_INFO_KEYS = ("lives", "episode_frame_number", "frame_number")
_DEFAULT_FRAMESKIP, _FRAMES_PER_SECOND = 4, 60
_DISPLAY_SCALE = 3
# The emulator's seeds and frame counts are signed 32-bit integers
_INTEGER_LIMIT = 2**30


def _get_backend_arguments(env: gym.Env, time_limit: float) -> dict[str, Any]:
    """:return: the arguments with which ``AtariVectorEnv`` emulates the game of ``env``"""
    settings = get_atari_settings(env)
    frameskip = settings["frameskip"]
    unsupported = {name: settings[name] for name, values in _SUPPORTED_VALUES.items() if settings[name] not in values}
    if not isinstance(frameskip, int):
        unsupported["frameskip"] = frameskip
    if unsupported:
        raise ValueError(f"ale-py's vector env does not support {unsupported}: use AtariWrapper instead of native_vec_env.")
    # For AtariEnv, a limit of None or below 1 is no limit
    max_frames = max(settings["max_num_frames_per_episode"] or 0, 0) or _INTEGER_LIMIT
    return {name: settings[name] for name in _FORWARDED_SETTINGS} | {
        "frameskip": frameskip if frameskip > 1 else _DEFAULT_FRAMESKIP,
        "max_num_frames_per_episode": int(min(max_frames, time_limit * frameskip, _INTEGER_LIMIT)),
    }


def _split_info(info: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [dict(zip(_INFO_KEYS, row, strict=True)) for row in zip(*(info[key].tolist() for key in _INFO_KEYS), strict=True)]


def _to_planes(stacks: np.ndarray) -> np.ndarray:
    """:param stacks: (envs, frames, height, width), in color with a last axis of channels"""
    return stacks if stacks.ndim == 4 else np.moveaxis(stacks, -1, 2).reshape(len(stacks), -1, *stacks.shape[2:4])


class _ColorRenderer:
    """
    Full-size color frames, which the backend does not expose, from a second set of emulators that replays its inputs.

    Until a frame is requested, it only stores the actions: one byte per env and step.
    """

    def __init__(self, create_emulators: Callable[[], AtariVectorEnv], action_space: gym.Space) -> None:
        self._create_emulators = create_emulators
        self._emulators: AtariVectorEnv | None = None
        self._action_space = action_space
        self._storage_dtype = np.float32 if action_space.shape else np.uint8
        # The seeds of each reset that is not replayed yet, and the actions before it
        self._resets: deque[tuple[bytearray, np.ndarray | None]] = deque()
        self._actions = bytearray()

    def record_reset(self, seeds: np.ndarray | None) -> None:
        if seeds is not None:
            self._resets.clear()
            self._actions.clear()
        self._resets.append((self._actions, seeds))
        self._actions = bytearray()

    def record_step(self, actions: np.ndarray) -> None:
        self._actions += actions.astype(self._storage_dtype).tobytes()

    def get_frames(self) -> np.ndarray:
        if self._emulators is None:
            if not self._resets:
                raise RuntimeError("Call reset() before render() on AtariVecEnv.")
            self._emulators = self._create_emulators()
        while self._resets:
            actions, seeds = self._resets.popleft()
            self._replay_actions(self._emulators, actions)
            self._frames = self._emulators.reset(seed=seeds)[0]
        actions, self._actions = self._actions, bytearray()
        self._replay_actions(self._emulators, actions)
        return self._frames[:, 0]

    def close(self) -> None:
        self._emulators = None

    def _replay_actions(self, emulators: AtariVectorEnv, actions: bytearray) -> None:
        shape = (-1, emulators.num_envs, *(self._action_space.shape or ()))
        for batch in np.frombuffer(actions, self._storage_dtype).reshape(shape):
            self._frames = emulators.step(batch.astype(self._action_space.dtype))[0]


class _EmulatorProxy:
    """Replaces the ``ale`` of a replaced env, whose state would be stale. It supports only rendering."""

    def __init__(self, get_frames: Callable[[], np.ndarray], index: int) -> None:
        self.getScreenRGB = lambda: get_frames()[index]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ale.{name} is not available under native_vec_env: use AtariWrapper to access the emulators.")


class AtariVecEnv(BatchedVecEnv):
    """
    Atari games as stacks of frames, channels first, with clipped rewards and an episode for each life.

    The Monitors record whole games with unclipped rewards. Each action is executed as given, so after a lost life the
    agent must press FIRE.

    :param envs: AtariEnvs with equal settings, whose emulators are released
    :param time_limits: each env's ``max_episode_steps``
    :param n_stack: frames in an observation
    :param screen_size: the height and width of a frame
    :param grayscale: otherwise each frame has a red, a green and a blue plane
    """

    backend: AtariVectorEnv

    def __init__(
        self, envs: Sequence[gym.Env], time_limits: Sequence[float], n_stack: int, screen_size: int, grayscale: bool
    ) -> None:
        arguments, *others = map(_get_backend_arguments, envs, time_limits, strict=True)
        for other in others:
            if differences := {name: (value, other[name]) for name, value in arguments.items() if value != other[name]}:
                raise ValueError(f"native_vec_env needs equal settings in all Atari envs, but they differ in {differences}.")
        create_emulators = partial(
            AtariVectorEnv, num_envs=len(envs), num_threads=min(len(envs), th.get_num_threads()), **arguments
        )
        # Its same-step autoreset would overwrite the info of a game's last step, so step_wait resets explicitly
        self.backend = create_emulators(
            stack_num=n_stack, img_height=screen_size, img_width=screen_size, grayscale=grayscale, reward_clipping=False
        )
        self._step_seconds = arguments["frameskip"] / _FRAMES_PER_SECOND
        self._display_time = 0.0
        shape = n_stack * (1 if grayscale else 3), screen_size, screen_size
        base_envs: list[Any] = [env.unwrapped for env in envs]
        height, width = base_envs[0].ale.getScreenDims()
        color_options = {"grayscale": False, "maxpool": False, "stack_num": 1, "img_height": height, "img_width": width}
        self._renderer = _ColorRenderer(
            partial(create_emulators, autoreset_mode="SameStep", **color_options), envs[0].action_space
        )
        for index, (env, base_env) in enumerate(zip(envs, base_envs, strict=True)):
            # Gymnasium's OrderEnforcing refuses to render an env that was never reset
            (env.env if isinstance(env, Monitor) else env).reset()
            env.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
            base_env.ale = _EmulatorProxy(self._renderer.get_frames, index)
        super().__init__(envs)

    def reset(self) -> np.ndarray:
        self.reset_monitors()
        # AtariEnv has no reset options
        seeds, _ = pop_reset_arguments(self)
        emulator_seeds = None
        if seeds[0] is not None:
            emulator_seeds = np.array([seed % _INTEGER_LIMIT for seed in seeds])  # type: ignore[operator]
        elif self.needs_reset:
            # The renderer needs known seeds
            emulator_seeds = np.random.default_rng().integers(_INTEGER_LIMIT, size=self.num_envs)
        self.needs_reset = False
        observations, info = self.backend.reset(seed=emulator_seeds)
        self._renderer.record_reset(emulator_seeds)
        self._lives, self.reset_infos = info["lives"], _split_info(info)
        return _to_planes(observations)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.backend.step(self.actions)
        if self.render_mode is not None:
            self._renderer.record_step(self.actions)
        game_over = terminated | truncated
        # Some games report 0 lives for a few frames before they end
        terminated = terminated | ((info["lives"] > 0) & (info["lives"] < self._lives))
        dones = terminated | truncated
        infos = [row | {"TimeLimit.truncated": False} for row in _split_info(info)]
        done_indices = dones.nonzero()[0]
        for index in done_indices:
            infos[index] |= build_terminal_info(_to_planes(observations[[index]])[0], terminated[index])
        if game_over.any():
            observations, info = self.backend.reset(options={"reset_mask": game_over})
        for index in done_indices:
            self.reset_infos[index] = _split_info(info)[index]
        self._lives = info["lives"]
        self.update_monitors(rewards.astype(np.float64), game_over, infos)
        if self.render_mode == "human":
            time.sleep(max(self._display_time + self._step_seconds - time.monotonic(), 0))
            self._display_time = time.monotonic()
            self.display_frame(self._renderer.get_frames()[0].repeat(_DISPLAY_SCALE, axis=0).repeat(_DISPLAY_SCALE, axis=1))
        return _to_planes(observations), np.sign(rewards).astype(np.float32), dones, infos

    def close(self) -> None:
        super().close()
        self._renderer.close()
        # ale-py joins its threads only in the destructor
        self.backend.ale = None  # type: ignore[assignment]
