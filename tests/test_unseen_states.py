"""States that the pretraining data lacked stay distinct and usable."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import FunctionEnv, make_agent
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, sync_envs_normalization

from sb3_lwm import CuriosityCallback, PretrainCallback, Transitions, WorldModel, collect_transitions, pretrain
from sb3_lwm.data.observations import Column
from sb3_lwm.models.scaling import LeafScaling
from sb3_lwm.sb3.normalization import freeze_statistics, get_statistics


def create_unbounded_box(size, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, (size,), dtype)


@pytest.mark.parametrize(
    "env_id, states",
    [
        ("CartPole-v1", [[1.3, 0, 0, 0], [2.39, 0, 0, 0], [2.39, 50, 0, 0], [2.39, 60, 0, 0]]),
        ("MountainCar-v0", [[0.3, 0.06], [0.6, 0.06]]),
    ],
)
def test_frozen_vec_normalize_merges_no_states_in_any_copy(env_id, states, tmp_path):
    venv, evaluation = (VecNormalize(make_vec_env(env_id, 2), training=training) for training in (True, False))
    data = collect_transitions(venv, 400, seed=0)
    sync_envs_normalization(venv, evaluation)
    venv.save(tmp_path / "vecnormalize.pkl")
    loaded = VecNormalize.load(tmp_path / "vecnormalize.pkl", make_vec_env(env_id))
    restored = VecNormalize(make_vec_env(env_id))
    freeze_statistics(restored, data.normalization)
    states = np.array(states, np.float32)
    expected = (states - data.normalization["/mean"]) / np.sqrt(data.normalization["/var"] + venv.epsilon)
    assert np.abs(expected).max() > venv.clip_obs
    for normalizer in (venv, evaluation, loaded, restored):
        normalizer.reset()
        normalized = normalizer.normalize_obs(states)
        np.testing.assert_allclose(normalized, expected, rtol=1e-6)
        np.testing.assert_allclose(normalizer.unnormalize_obs(normalized), states, atol=1e-5)
        assert type(normalized) is type(normalizer.unnormalize_obs(normalized)) is np.ndarray


def test_statistics_that_a_trained_policy_depends_on_are_frozen_unchanged():
    venv = VecNormalize(make_vec_env("CartPole-v1", 2))
    agent = make_agent(PPO, venv).learn(64)
    states = np.array([[0.1, 0, 0, 0], [100, 0, 0, 0]])
    expected = venv.normalize_obs(states)
    collect_transitions(venv, 100, policy=agent)
    venv.reset()
    np.testing.assert_array_equal(venv.normalize_obs(states), expected)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([0, 1e-6, 1e-3, 1, 1e3]), st.sampled_from([0, -3, 100]), st.sampled_from([np.inf, 1e7]))
def test_scaling_is_linear_on_the_data_and_strictly_monotonic_and_moderate_beyond(std, mean, bound):
    values = (std * (mean + np.random.default_rng(0).normal(size=(500, 1)))).astype(np.float32)
    scaling = LeafScaling(spaces.Box(-bound, bound, (1,)))
    scaling.fit(Column(values))
    if std:
        np.testing.assert_allclose(scaling(th.tensor(values)), (values - values.mean()) / values.std(), atol=1e-3)
    distances = np.geomspace(0.1, 1e4, 30) * max(std, 1)
    far = np.concatenate([values.min() - distances[::-1], values.max() + distances])
    scaled = scaling(th.tensor(far[:, None], dtype=th.float32)).ravel()
    assert scaled.diff().min() > 1e-3 and scaled.abs().max() < 30
    assert scaling(th.tensor([[np.finfo(np.float32).max]])).isfinite().all()


class CueEnv(gym.Env):
    """Feature 0 is ``jitter`` alone until ``has_cue`` is set. Then the action ``cue > 0.6`` has reward 1."""

    observation_space, action_space, has_cue = create_unbounded_box(2), spaces.Discrete(2), False

    def __init__(self, jitter):
        self.jitter = jitter

    def get_observation(self):
        self.cue = self.np_random.uniform(0.2, 1) * self.has_cue
        return np.array([self.cue + self.jitter * self.np_random.normal(), self.position], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        reward = float(self.has_cue and action == (self.cue > 0.6))
        self.position, self.step_count = self.position + (2 * int(action) - 1) / 3, self.step_count + 1
        return self.get_observation(), reward, self.step_count == 10, False, {}


@pytest.mark.parametrize(
    "jitter, normalize, frozen", [(0, True, False), (0, False, True), (1e-3, False, False), (1e-6, True, True)]
)
def test_agent_learns_from_a_feature_that_was_constant_in_pretraining(jitter, normalize, frozen):
    venv = VecNormalize(make_vec_env(lambda: CueEnv(jitter), 16), norm_obs=normalize, norm_reward=False)
    model = pretrain(collect_transitions(venv, 1000, seed=0), n_updates=100, seed=0)
    venv.env_method("set_wrapper_attr", "has_cue", True)
    agent = make_agent(
        PPO, venv, dict(world_model=model, frozen=frozen), batch_size=128, n_epochs=4, learning_rate=3e-3, gamma=0.0
    )
    agent.learn(4000)
    cues = np.linspace(0.2, 1, 100)
    actions, _ = agent.predict(venv.normalize_obs(np.stack([cues, 0 * cues], axis=1)), deterministic=True)
    assert np.mean(actions == (cues > 0.6)) > 0.8


@pytest.mark.parametrize(
    "space, seen, unseen",
    [
        (spaces.MultiBinary(2), [[0, 0], [0, 1]], [[1, 0], [1, 1]]),
        (spaces.Discrete(4, start=1), [1, 2], [3, 4]),
        (spaces.MultiDiscrete([2, 2]), [[0, 0], [0, 1]], [[1, 0], [1, 1]]),
    ],
)
def test_categories_that_the_data_lacked_get_latents_far_from_the_seen_ones(space, seen, unseen):
    seen, unseen = np.array(seen, space.dtype), np.array(unseen, space.dtype)
    data = collect_transitions(FunctionEnv(space, lambda step, rng: seen[step % 2]), 100, seed=0)
    model = pretrain(data, n_updates=20, seed=0)
    assert th.cdist(model.encode(seen), model.encode(unseen)).min() > 1


def test_latents_of_far_states_stay_near_those_of_the_data_also_after_loading(tmp_path):
    env = FunctionEnv(spaces.Box(-5, 5, (2,)), lambda step, rng: np.array([-1 + 0.01 * step, rng.random()], np.float32))
    data = collect_transitions(env, 500, seed=0)
    model = pretrain(data, n_updates=100, seed=0)
    model.save(tmp_path / "model.lwm")
    far = np.array([[position, 0.5] for position in (0, 1, 3, 5)], np.float32)
    latents = model.encode(far)
    assert latents.abs().max() < 10 * model.encode(data.observations(data.sources)).abs().max()
    assert th.pdist(latents).min() > 0.5
    th.testing.assert_close(WorldModel.load(tmp_path / "model.lwm").encode(far), latents)


@pytest.mark.parametrize("dtype, offset, unit", [(np.float64, 1.7e9, 0.01), (np.int64, 10**12, 1), (np.int32, 2**30, 1)])
@pytest.mark.parametrize("normalize", [False, True])
def test_feature_with_a_large_offset_keeps_its_precision(dtype, offset, unit, normalize, tmp_path):
    env = FunctionEnv(spaces.Box(0, 2 * offset - 1, (1,), dtype), lambda step, rng: np.array([offset + unit * step], dtype))
    venv = VecNormalize(make_vec_env(lambda: env), norm_obs=normalize)
    collect_transitions(venv, 200, seed=0).save(tmp_path / "data.lwm")
    data = Transitions.load(tmp_path / "data.lwm")
    assert len(np.unique(data.observations(data.sources))) == 10
    model = pretrain(data, n_updates=5, seed=0)
    states = venv.normalize_obs((offset + unit * np.arange(11)[:, None]).astype(dtype))
    np.testing.assert_allclose(model.encoder.scale(th.as_tensor(states)).diff(dim=0), 0.33, atol=0.03)


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO, DQN])
def test_feature_with_a_large_offset_survives_the_agents_buffer(algorithm):
    env = FunctionEnv(create_unbounded_box(1, np.float64), lambda step, rng: np.array([1.7e9 + step]))
    agent = make_agent(algorithm, env).learn(32, PretrainCallback(n_steps=100, n_updates=3, frozen=False))
    batch = agent.replay_buffer.sample(200) if algorithm is DQN else next(agent.rollout_buffer.get())
    extractor = (network := getattr(agent.policy, "q_net", agent.policy)).features_extractor
    features = network.extract_features(batch.observations, extractor)
    assert len(features.round(decimals=4).unique(dim=0)) >= 10


def pretrain_under_vec_normalize(seed):
    return pretrain(collect_transitions(VecNormalize(make_vec_env("CartPole-v1")), 100, seed=seed), n_updates=2, seed=0)


def test_statistics_in_use_are_not_replaced_by_another_models():
    first, second = map(pretrain_under_vec_normalize, (0, 1))
    venv = VecNormalize(make_vec_env("CartPole-v1"))
    with pytest.raises(ValueError, match="different VecNormalize statistics"):
        make_agent(PPO, venv, dict(world_model=first)).learn(32, CuriosityCallback(world_model=second))
    make_agent(PPO, venv, dict(world_model=second)).learn(32, CuriosityCallback(world_model=second))
    np.testing.assert_array_equal(get_statistics(venv)["/var"], second.normalization["/var"])

    plain = make_agent(PPO, VecNormalize(make_vec_env("CartPole-v1"))).learn(32)
    with pytest.raises(ValueError, match="trained under other VecNormalize statistics"):
        plain.learn(32, CuriosityCallback(world_model=first))


@pytest.mark.parametrize("stack_size", [1, 3])
def test_calibration_takes_no_extra_steps_and_matches_the_frozen_env(stack_size):
    def create_env():
        return VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), stack_size)

    venv, reference = create_env(), create_env()
    cartpole, calls = venv.unwrapped.envs[0].unwrapped, []
    step = cartpole.step
    cartpole.step = lambda action: calls.append(action) or step(action)
    data = collect_transitions(venv, 1000, seed=0)
    assert data.n_env_steps == len(data) == 2 * len(calls) == 1000
    freeze_statistics(reference, data.normalization)
    assert collect_transitions(reference, 1000, seed=0).compute_digest() == data.compute_digest()
