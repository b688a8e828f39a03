"""The maze, Pyramids, native VecEnvs and wrappers. Ids are registered by name, so Numba loads only when an env is created."""

import gymnasium as gym

from sb3_lwm.envs.atari_wrapper import wrap_atari
from sb3_lwm.envs.curriculum import MazeCurriculum
from sb3_lwm.envs.minigrid_symbols import MiniGridSymbols
from sb3_lwm.envs.native import native_vec_env
from sb3_lwm.envs.noisy_tv import NoisyTV

for _size in (8, 16, 28):
    gym.register(
        f"LwmMaze-{_size}x{_size}-v0", "sb3_lwm.envs.maze:MazeEnv", max_episode_steps=4 * _size, kwargs={"size": _size}
    )
gym.register("LwmPyramids-v0", "sb3_lwm.envs.pyramids:PyramidsEnv", max_episode_steps=1000)

__all__ = ["MazeCurriculum", "MiniGridSymbols", "NoisyTV", "native_vec_env", "wrap_atari"]
