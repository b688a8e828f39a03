import math

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_lwm.common.validation import PositiveInt, validate_arguments
from sb3_lwm.envs.batched import SimulatorEnv, SimulatorVecEnv
from sb3_lwm.sb3.base_vec_env import BatchedVecEnv
from sb3_lwm.sb3.wrappers import call_on_envs, iterate_wrappers


@validate_arguments
def native_vec_env(
    venv: VecEnv, n_stack: PositiveInt | None = None, screen_size: PositiveInt | None = None, grayscale: bool | None = None
) -> VecEnv:
    """
    Replace a VecEnv of mazes, Pyramids or Atari games by one that steps all envs in a single call.

    In the Zoo: ``vec_env_wrapper: sb3_lwm.envs.native_vec_env``. Each env's seed, settings and Monitor are kept. Atari
    games get the preprocessing of ``AtariWrapper`` and a frame stack, so the entry needs neither ``env_wrapper`` nor
    ``frame_stack``.

    :param venv: a DummyVecEnv or SubprocVecEnv of otherwise unwrapped envs; do not use or close it afterwards
    :param n_stack: Atari frames in an observation; 4 by default
    :param screen_size: the height and width of an Atari frame; 84 by default
    :param grayscale: False gives each Atari frame three planes, for games whose objects differ only in hue
    """
    if venv is not venv.unwrapped or isinstance(venv, BatchedVecEnv):
        raise ValueError(f"native_vec_env would drop {type(venv).__name__}: put it first among the vec env wrappers.")
    # Only AtariEnv and our simulators have these
    is_atari = venv.has_attr("load_game")
    if not (is_atari or venv.has_attr("simulator")) or None in venv.get_attr("spec"):
        raise ValueError("native_vec_env supports only a registered maze, Pyramids or Atari env; remove it for any other.")
    for name, value in (("screen_size", screen_size), ("grayscale", grayscale)):
        if value is not None and not is_atari:
            raise ValueError(f"{name}={value} applies only to Atari games.")
    if n_stack is not None and not is_atari:
        raise ValueError(f"n_stack={n_stack} applies only to Atari games. Use frame_stack or VecFrameStack for this env.")
    # With "human", each simulator's HumanRendering wrapper must receive its steps, so the envs stay as they are
    if venv.render_mode == "human" and not is_atari:
        return venv
    _check_wrappers(venv)
    envs = venv.envs if isinstance(venv, DummyVecEnv) else _move_to_this_process(venv)
    time_limits = [_get_time_limit(env) for env in envs]
    native: BatchedVecEnv
    if is_atari:
        from ale_py.env import AtariEnv

        from sb3_lwm.envs.atari import AtariVecEnv

        _check_base_envs(envs, AtariEnv)
        native = AtariVecEnv(envs, time_limits, n_stack or 4, screen_size or 84, grayscale is not False)
    else:
        _check_base_envs(envs, SimulatorEnv)
        native = SimulatorVecEnv(envs, time_limits)
    native.transfer_reset_arguments(venv)
    return native


def _check_wrappers(venv: VecEnv) -> None:
    for index, spec in enumerate(venv.get_attr("spec")):
        # A spec lists every wrapper but TimeLimit and Gymnasium's checkers
        names = [wrapper.name for wrapper in spec.additional_wrappers]
        if "Monitor" in names:
            names.remove("Monitor")
            if not names and (outermost := venv.env_method("class_name", indices=index)[0]) != "Monitor":
                names.append(outermost)
        if names:
            raise ValueError(f"native_vec_env would drop the env wrappers {names}: remove either them or native_vec_env.")


def _check_base_envs(envs: list[gym.Env], base_class: type[gym.Env]) -> None:
    first = envs[0].unwrapped
    for env in (env.unwrapped for env in envs):
        if type(env) is not type(first) or env.observation_space != first.observation_space:
            raise ValueError(f"native_vec_env needs envs of one class and observation space, but got {first} and {env}.")
    for name in ("reset", "step"):
        if getattr(type(first), name) is not getattr(base_class, name):
            raise ValueError(f"native_vec_env would skip {type(first).__name__}.{name}: remove native_vec_env for this env.")


def _get_time_limit(env: gym.Env) -> float:
    """:return: the lowest ``max_episode_steps`` of the env's TimeLimit wrappers"""
    limits = (getattr(wrapper.spec, "max_episode_steps", None) for wrapper in iterate_wrappers(env))
    return min(filter(None, limits), default=math.inf)


def _close_monitor_log(env: gym.Env) -> str | None:
    """An open log cannot be pickled. :return: its path"""
    if not (isinstance(env, Monitor) and env.results_writer):
        return None
    writer, env.results_writer = env.results_writer, None
    writer.close()
    return writer.file_handler.name


def _move_to_this_process(venv: VecEnv) -> list[gym.Env]:
    """Close a SubprocVecEnv. :return: copies of its envs, whose Monitors append to the same logs"""
    paths = call_on_envs(venv, _close_monitor_log)
    # A bound method is pickled with its object, the outermost wrapper
    envs = [step.__self__ for step in venv.get_attr("step")]
    venv.close()
    for env, path in zip(envs, paths, strict=True):
        if path is not None:
            env.results_writer = ResultsWriter(path, None, env.reset_keywords + env.info_keywords, override_existing=False)
    return envs
