"""The base class and the helpers of VecEnvs that step all their envs in one call."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def pop_reset_arguments(venv: VecEnv) -> tuple[list[int | None], list[dict[str, Any]]]:
    """:return: each env's pending seed and options, which are then cleared"""
    seeds, options = venv._seeds, venv._options
    venv._reset_seeds()
    venv._reset_options()
    return seeds, options


def build_terminal_info(observation: np.ndarray, terminated: bool) -> dict[str, Any]:
    """:return: the keys that the VecEnv API adds to the info of an episode's last step"""
    return {"terminal_observation": observation, "TimeLimit.truncated": not terminated}


def validate_actions(actions: Any, space: gym.Space, n_envs: int) -> np.ndarray:
    """:return: the actions with the space's dtype and shape, for compiled code that has no bounds checks"""
    actions = np.asarray(actions).astype(space.dtype, casting="same_kind").reshape(-1, *space.shape or ())
    if len(actions) != n_envs:
        raise ValueError(f"Expected one action for each of {n_envs} envs, but got {len(actions)}.")
    if isinstance(space, spaces.Discrete) and (actions.min() < 0 or actions.max() >= space.n):
        raise ValueError(f"actions must be in {space}, but got {actions}.")
    return actions


def peek_observations(venv: VecEnv, actions: np.ndarray) -> np.ndarray:
    """:return: the observations that ``actions`` would lead to, from the envs' ``peek`` method"""
    base = venv.unwrapped
    if isinstance(base, BatchedVecEnv):
        return base.backend.peek(actions)
    return np.concatenate([base.env_method("peek", action, indices=index)[0] for index, action in enumerate(actions)])


class BatchedVecEnv(DummyVecEnv):
    """
    A DummyVecEnv whose subclass steps one ``backend`` instead of each env.

    The envs still provide attributes, methods, metadata and rendering, and their Monitors record the episodes.

    :param envs: the replaced envs; a Monitor must be the outermost wrapper
    """

    backend: Any

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        super().__init__([lambda env=env: env for env in envs])  # type: ignore[misc]
        self._monitors = [(index, env) for index, env in enumerate(envs) if isinstance(env, Monitor)]
        self.needs_reset = True

    def transfer_reset_arguments(self, source: VecEnv) -> None:
        self._seeds, self._options = pop_reset_arguments(source)

    def step_async(self, actions: np.ndarray) -> None:
        if self.needs_reset:
            raise RuntimeError(f"Call reset() before step() on {type(self).__name__}.")
        self.actions = validate_actions(actions, self.action_space, self.num_envs)

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if mode == "human" and self.render_mode == "rgb_array":
            # SB3 would call cv2.imshow, which headless OpenCV lacks
            self.display_frame(super().render("rgb_array"))
            return None
        return super().render(mode)

    def display_frame(self, frame: Any) -> None:
        import pygame

        pygame.display.init()
        window = pygame.display.get_surface() or pygame.display.set_mode(frame.shape[1::-1], pygame.RESIZABLE)
        window.blit(pygame.transform.scale(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), window.get_size()))
        pygame.event.pump()
        pygame.display.flip()

    def reset_monitors(self) -> None:
        """Discard the unfinished episodes, as ``Monitor.reset`` does."""
        for _, monitor in self._monitors:
            if not (monitor.allow_early_resets or monitor.needs_reset):
                raise RuntimeError("Cannot reset during an episode: the Monitor has allow_early_resets=False.")
            monitor.rewards, monitor.needs_reset = [], False

    def update_monitors(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Record one step of all envs, as ``Monitor.step`` does."""
        reward_values, done_values = rewards.tolist(), dones.tolist()
        for index, monitor in self._monitors:
            monitor.rewards.append(reward_values[index])
            monitor.total_steps += 1
            if done_values[index]:
                _record_episode(monitor, infos[index])


def _record_episode(monitor: Monitor, info: dict[str, Any]) -> None:
    episode_return, length, seconds = sum(monitor.rewards), len(monitor.rewards), time.time() - monitor.t_start
    monitor.rewards = []
    monitor.episode_returns.append(episode_return)
    monitor.episode_lengths.append(length)
    monitor.episode_times.append(seconds)
    episode = {"r": round(episode_return, 6), "l": length, "t": round(seconds, 6)}
    info["episode"] = episode | {key: info[key] for key in monitor.info_keywords}
    if monitor.results_writer:
        monitor.results_writer.write_row(info["episode"])
