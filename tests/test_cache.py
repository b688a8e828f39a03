"""A cached model is used only where it equals a new one, and no state of the cache raises an error."""

import os
import tempfile
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
import zoo
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from helpers import OBSERVATION_SPACES, create_noise_venv, flatten_weights, make_agent
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import PretrainCallback, collect_transitions
from sb3_lwm.models.dynamics import DenseDynamics
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.objectives import Contrastive

OPTIONS = dict(n_steps=60, n_updates=3, batch_size=8, seed=0)


@pytest.fixture(scope="module")
def data():
    return collect_transitions(make_vec_env("CartPole-v1"), 60, seed=0)


def fit_model(data, cache_dir, **options):
    callback = PretrainCallback(cache_dir=cache_dir, **OPTIONS | options)
    return callback.fit_to(data, callback.seed, "cpu")


def is_same_entry(first, second):
    """Two runs of pretraining never take exactly the same time."""
    return first.summary["seconds"] == second.summary["seconds"]


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: VecNormalize(make_vec_env("CartPole-v1", 2)),
        lambda: create_noise_venv(OBSERVATION_SPACES["channels first"], spaces.Discrete(2)),
        lambda: make_atari_env("ale_py:BreakoutNoFrameskip-v4", wrapper_kwargs=dict(screen_size=36)),
    ],
    ids=["normalized", "images", "atari"],
)
def test_a_hit_and_a_miss_train_the_same_agent_as_no_cache(create_env, tmp_path, monkeypatch):
    # Three updates on Atari count as a collapse
    monkeypatch.setattr(Contrastive, "min_latent_std", 0)
    callbacks = [PretrainCallback(cache_dir=directory, **OPTIONS) for directory in (None, tmp_path, tmp_path)]
    uncached, miss, hit = (
        flatten_weights(make_agent(PPO, create_env(), n_epochs=1).learn(32, callback).policy) for callback in callbacks
    )
    assert is_same_entry(callbacks[1].world_model, callbacks[2].world_model)
    assert th.equal(uncached, miss) and th.equal(uncached, hit)


def test_an_env_that_depends_on_external_state_gets_a_new_model_in_the_zoo(tmp_path, monkeypatch):
    reward_file = tmp_path / "reward.txt"
    spec = EnvSpec(
        "FileReward-v0", lambda: gym.wrappers.TransformReward(CartPoleEnv(), lambda _: float(reward_file.read_text()))
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    entry = zoo.create_entry(zoo.create_pretrain_item(cache_dir=str(tmp_path / "cache"), **OPTIONS), n_epochs=1)
    for reward in (1, 5):
        reward_file.write_text(str(reward))
        agent = PPO.load(zoo.train(tmp_path, entry, "--eval-freq", -1, env=spec.id) / f"{spec.id}.zip")
        assert agent.policy.features_extractor.world_model.reward_scale == reward


@pytest.mark.parametrize(
    "options",
    [
        dict(seed=1),
        dict(objective="predictive"),
        dict(n_updates=4),
        dict(batch_size=9),
        dict(learning_rate=0.01),
        dict(held_out=0.3),
        dict(model_kwargs=dict(latent_dim=3)),
        dict(objective_kwargs=dict(margin=2)),
    ],
    ids=str,
)
def test_each_option_is_part_of_the_key(options, data, tmp_path):
    first, changed, repeated = (fit_model(data, tmp_path, **overrides) for overrides in ({}, options, options))
    assert is_same_entry(changed, repeated) and not is_same_entry(first, changed)


@pytest.mark.parametrize(
    "get_setting, set_setting, value",
    [
        (th.get_num_threads, th.set_num_threads, 2),
        (th.get_float32_matmul_precision, th.set_float32_matmul_precision, "medium"),
        (th.are_deterministic_algorithms_enabled, th.use_deterministic_algorithms, True),
    ],
    ids=["threads", "precision", "deterministic"],
)
def test_torch_settings_are_part_of_the_key(get_setting, set_setting, value, data, tmp_path):
    first, original = fit_model(data, tmp_path, n_updates=1), get_setting()
    set_setting(value)
    try:
        assert not is_same_entry(first, fit_model(data, tmp_path, n_updates=1))
    finally:
        set_setting(original)


class CustomObjective(Contrastive):
    pass


class CustomDynamics(DenseDynamics):
    pass


class CustomEncoder(FlatEncoder):
    pass


@pytest.mark.parametrize(
    "options",
    [
        dict(objective=CustomObjective),
        dict(objective="test_cache.CustomObjective"),
        dict(model_kwargs=dict(encoder=CustomEncoder)),
        dict(model_kwargs=dict(encoder="test_cache.CustomEncoder")),
        dict(model_kwargs=dict(dynamics=CustomDynamics)),
        dict(seed=None),
    ],
    ids=["objective", "objective path", "encoder", "encoder path", "dynamics", "no seed"],
)
def test_a_model_that_its_key_would_not_determine_is_not_cached(options, data, tmp_path):
    fit_model(data, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda contents: contents[:-50], lambda contents: contents[:-2000] + bytes(8) + contents[-1992:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(damage, data, tmp_path):
    expected = fit_model(data, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    recomputed, hit = fit_model(data, tmp_path), fit_model(data, tmp_path)
    assert th.equal(flatten_weights(recomputed), flatten_weights(expected))
    assert is_same_entry(recomputed, hit) and not is_same_entry(recomputed, expected)


def test_a_cache_dir_that_is_a_file_only_warns(data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not stored in cache_dir"):
        assert th.equal(flatten_weights(fit_model(data, tmp_path / "file")), flatten_weights(fit_model(data, None)))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as a second user")
@pytest.mark.filterwarnings("ignore:The world model was not stored")
@pytest.mark.parametrize("directory_mode", [0o700, 0o755, 0o777, 0o1777], ids=oct)
@pytest.mark.parametrize("file_mode", [0o600, 0o644], ids=oct)
def test_another_users_cache_is_read_where_it_can_be(directory_mode, file_mode, data):
    with tempfile.TemporaryDirectory() as name:
        expected = fit_model(data, name)
        next(Path(name).iterdir()).chmod(file_mode)
        Path(name).chmod(directory_mode)
        os.seteuid(65534)
        try:
            model = fit_model(data, name)
        finally:
            os.seteuid(0)
    assert th.equal(flatten_weights(model), flatten_weights(expected))
    assert is_same_entry(model, expected) == (directory_mode != 0o700 and file_mode == 0o644)
