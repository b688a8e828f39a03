"""Parsing and validation of options from YAML and Python."""

import math
from functools import partial
from typing import Annotated

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import zoo
from gymnasium import spaces
from helpers import flatten_weights
from pydantic import Field
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_lwm import CuriosityCallback, PlainExtractor, PretrainCallback, SearchSpace, VecCuriosity, WorldModelExtractor, envs
from sb3_lwm.common.validation import split_options

YAML_CONFIG = """default:
  policy: MlpPolicy
  n_envs: 2
  n_timesteps: 128
  n_steps: 32
  env_kwargs: {step_reward: -1e-3}
  callback:
    - sb3_lwm.PretrainCallback:
        {n_steps: 2e2, n_updates: 10, learning_rate: 1e-3, model_kwargs: {net_arch: [1e1, 8]}, save_path: ~/é d/m.lwm}
    - sb3_lwm.CuriosityCallback: {scale: lin_1e-2, learning_rate: 5e-4, world_model: ~/é d/m.lwm}
"""


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_yaml_config_gives_the_same_run_as_python_arguments(encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config_path, model = tmp_path / "mój config.yml", tmp_path / "reference.lwm"
    config_path.write_text(YAML_CONFIG, encoding, newline=newline)
    run = zoo.train(tmp_path, {}, "--conf-file", config_path, "--eval-freq", -1, env="LwmPyramids-v0")

    callbacks = [
        PretrainCallback(n_steps=200, n_updates=10, learning_rate=0.001, model_kwargs={"net_arch": (10, 8)}, save_path=model),
        CuriosityCallback(scale=LinearSchedule(0.01, 0.0, 1.0), learning_rate=0.0005, world_model=model),
    ]
    venv = make_vec_env("LwmPyramids-v0", 2, seed=1, env_kwargs={"step_reward": -0.001})
    reference = PPO("MlpPolicy", venv, n_steps=32, seed=1).learn(128, callbacks)
    assert th.equal(flatten_weights(PPO.load(run / "LwmPyramids-v0.zip").policy), flatten_weights(reference.policy))
    assert (tmp_path / "é d" / "m.lwm").is_file()


def test_curriculum_parses_yaml_number_strings():
    curriculum = envs.MazeCurriculum(threshold="9e-1", window="1e2", max_level="2e1")
    assert (curriculum.threshold, curriculum.max_level) == (0.9, 20)


@pytest.mark.parametrize(
    "factory, option",
    [
        (PretrainCallback, "n_updates"),
        (CuriosityCallback, "learning_rate"),
        (SearchSpace, "model_trials"),
        (envs.MazeCurriculum, "threshold"),
        (partial(VecCuriosity, make_vec_env("CartPole-v1")), "bonus"),
        (partial(envs.native_vec_env, make_vec_env("CartPole-v1")), "n_stack"),
        (partial(envs.NoisyTV, gym.make("CartPole-v1")), "n_bits"),
        (partial(WorldModelExtractor, spaces.Discrete(2)), "frozen"),
        (partial(PlainExtractor, spaces.Discrete(2)), "latent_dim"),
        (partial(gym.make, "LwmMaze-8x8-v0"), "size"),
        (partial(gym.make, "LwmPyramids-v0"), "step_reward"),
    ],
)
def test_unknown_option_error_suggests_the_nearest_name(factory, option):
    with pytest.raises(ValueError, match=f"Did you mean '{option}'"):
        factory(**{option[:-1]: 1})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model_kwargs": "dict(latent_dim=3)"}, "in YAML is written"),
        ({"objective_kwargs": ["margin", 2]}, "must be a dict"),
        ({"plan": "false"}, "true, false or a dict"),
        ({"seed": -1}, "'seed': must be at least 0"),
        ({"objective": "sb3_lwm.objectives.Contrastiv"}, "subclass of Objective"),
        ({"objective": "contrastive."}, "Did you mean 'contrastive'"),
        ({"objective": "missing_module.Loss"}, "No module named 'missing_module'"),
        ({"plan": 1.5}, "true, false or a dict"),
        ({"frozen": "no way"}, "true or false"),
        ({"save_path": "None"}, "'save_path': YAML reads None as a string"),
        ({"cache_dir": "None"}, "Write null"),
        ({"cache_dir": True}, "'cache_dir': must be of type str"),
        ({"n_steps": True}, "'n_steps': must be a number"),
        ({"n_steps": math.inf}, "must be finite"),
        ({"learning_rate": "inf"}, "must be finite"),
        ({"repeat_probability": math.nan}, "must be finite"),
    ],
)
def test_invalid_option_value_raises_a_specific_error(options, message):
    with pytest.raises(ValueError, match=message):
        PretrainCallback(**options)


@pytest.mark.parametrize("scale", [True, math.inf, math.nan, -1, "lin_inf", ".inf", [1]])
def test_invalid_scale_is_refused(scale):
    with pytest.raises(ValueError, match="'scale'"):
        CuriosityCallback(scale=scale)


class UserComponent:
    def __init__(
        self,
        width: Annotated[int, "hidden units"] = 4,
        rate: Annotated[float | None, Field(lt=1)] = None,
        clip: float = 1.0,
        depth: int = None,  # noqa: RUF013
        kernel: tuple[int, int] = (3, 3),
        widths: list[int] | None = None,
        space: spaces.Space | None = None,
    ):
        pass


@pytest.mark.parametrize(
    "name, value, expected",
    [
        *(("width", value, 50_000) for value in ("5e4", 5e4, "50000", np.int64(50_000), np.float32(5e4))),
        ("width", str(2**62 + 1), 2**62 + 1),
        ("rate", "1e-3", 0.001),
        ("clip", math.inf, math.inf),
        ("depth", None, None),
        ("kernel", ["1e0", 2], (1, 2)),
        ("widths", np.array([1, 2]), [1, 2]),
        ("space", "unchecked", "unchecked"),
    ],
)
def test_user_annotations_convert_options(name, value, expected):
    converted = split_options({name: value}, UserComponent)[0][name]
    assert converted == expected and type(converted) is type(expected)


@pytest.mark.parametrize("name, value", [("width", 2.5), ("width", True), ("rate", 2), ("kernel", [1]), ("widths", "12")])
def test_user_annotations_refuse_options(name, value):
    with pytest.raises(ValueError, match=f"for option '{name}'"):
        split_options({name: value}, UserComponent)
