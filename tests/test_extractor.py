import subprocess
import sys

import numpy as np
import pytest
import torch as th
from helpers import (
    ALGORITHMS,
    DISCRETE_ALGORITHMS,
    OBSERVATION_SPACES,
    create_default_env,
    create_noise_venv,
    flatten_weights,
    make_agent,
)
from sb3_contrib import QRDQN, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_lwm import collect_transitions, pretrain
from sb3_lwm.models import Encoder
from sb3_lwm.sb3.extractor import get_extractors


@pytest.fixture
def get_model(cartpole_model, pendulum_model):
    return lambda algorithm: cartpole_model if algorithm in DISCRETE_ALGORITHMS else pendulum_model


def pretrain_briefly(venv):
    return pretrain(collect_transitions(venv, 100, seed=0), n_updates=5, seed=0)


def get_buffer(agent):
    return getattr(agent, "replay_buffer", None) or agent.rollout_buffer


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_frozen_weights_are_unchanged_and_caching_changes_no_result(algorithm, get_model):
    model = get_model(algorithm)
    untrained = flatten_weights(make_agent(algorithm, extractor=dict(world_model=model)).policy)
    cached, uncached = (
        make_agent(algorithm, extractor=dict(world_model=model, cache=cache)).learn(64) for cache in (True, False)
    )
    for extractor in get_extractors(cached).values():
        th.testing.assert_close(extractor.encoder.state_dict(), model.encoder.state_dict(), rtol=0, atol=0, check_device=False)
    assert get_buffer(cached).observations.shape[-1:] == model.latent_shape != get_buffer(uncached).observations.shape[-1:]
    difference, learned = (
        (flatten_weights(cached.policy) - other).norm() for other in (flatten_weights(uncached.policy), untrained)
    )
    # One observation and a batch of them are multiplied with different rounding
    assert difference < 0.01 * learned


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_fine_tuning_starts_from_the_pretrained_weights_and_is_saved(algorithm, get_model, tmp_path):
    model = get_model(algorithm)
    pretrained = flatten_weights(model.encoder)
    agent = make_agent(algorithm, extractor=dict(world_model=model, frozen=False, lr_scale=0.5, warmup_steps=33))
    assert all(th.equal(flatten_weights(extractor.encoder), pretrained) for extractor in get_extractors(agent).values())
    agent.learn(64).save(tmp_path / "agent")
    assert not all(th.equal(flatten_weights(extractor.encoder), pretrained) for extractor in get_extractors(agent).values())
    assert th.equal(flatten_weights(model.encoder), pretrained)
    loaded = algorithm.load(tmp_path / "agent", create_default_env(algorithm))
    assert th.equal(flatten_weights(loaded.policy), flatten_weights(agent.policy))
    loaded.learn(48)


@pytest.mark.parametrize("algorithm", [A2C, TRPO])
def test_the_learning_rate_scale_and_the_warm_up(algorithm, cartpole_model):
    def compute_weight_changes(**options):
        agent = make_agent(algorithm, extractor=dict(world_model=cartpole_model, frozen=False, **options))
        before = [flatten_weights(module) for module in (agent.policy.features_extractor, agent.policy.action_net)]
        agent.learn(32)
        assert len(agent.policy.optimizer.param_groups) == 1
        return flatten_weights(agent.policy.features_extractor) - before[0], flatten_weights(agent.policy.action_net) - before[
            1
        ]

    (encoder, head), (slow_encoder, same_head) = compute_weight_changes(), compute_weight_changes(lr_scale=0.1)
    assert encoder.any() and th.allclose(slow_encoder, 0.1 * encoder, atol=1e-7) and th.equal(head, same_head)
    assert not compute_weight_changes(warmup_steps=32)[0].any()


class BackboneEncoder(Encoder):
    def __init__(self, observation_space):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).requires_grad_(False)
        self.head, self.latent_shape = nn.Linear(6, 3), (3,)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))


@pytest.mark.parametrize("algorithm", [PPO, DQN, TRPO])
def test_fine_tuning_skips_the_frozen_part_of_the_encoder(algorithm, tmp_path):
    data = collect_transitions(make_vec_env("CartPole-v1"), 100, seed=0)
    model = pretrain(data, model_kwargs=dict(encoder=BackboneEncoder), n_updates=2, seed=0)
    make_agent(algorithm, extractor=dict(world_model=model, frozen=False)).learn(48).save(tmp_path / "agent")
    agent = algorithm.load(tmp_path / "agent", create_default_env(algorithm)).learn(48)
    actual, pretrained = next(iter(get_extractors(agent).values())).encoder.network, model.encoder.network
    th.testing.assert_close(actual.backbone.state_dict(), pretrained.backbone.state_dict(), rtol=0, atol=0, check_device=False)
    assert not th.equal(flatten_weights(actual.head), flatten_weights(pretrained.head))


def test_model_updates_alone_train_the_encoder_and_are_saved(cartpole_model, tmp_path):
    extractor = dict(world_model=cartpole_model, frozen=False, lr_scale=0, model_updates=5)
    agent = make_agent(PPO, make_vec_env("CartPole-v1", 8), extractor, n_steps=256, batch_size=2048, n_epochs=1).learn(4096)
    assert not th.equal(flatten_weights(agent.policy.features_extractor.encoder), flatten_weights(cartpole_model.encoder))
    agent.save(tmp_path / "agent")
    (saved_model,) = PPO.load(tmp_path / "agent").fine_tuning["models"].values()
    assert not th.equal(flatten_weights(saved_model.dynamics), flatten_weights(cartpole_model.dynamics))


def test_a_saved_agent_loads_in_a_new_process_without_the_model_file(cartpole_model, tmp_path):
    cartpole_model.save(tmp_path / "model.lwm")
    agent = make_agent(PPO, extractor=dict(path=tmp_path / "model.lwm"))
    agent.save(tmp_path / "untrained")
    agent.learn(64).save(tmp_path / "agent")
    (tmp_path / "model.lwm").unlink()
    code = (
        "import torch; from stable_baselines3 import PPO; PPO.load('untrained');"
        "print(PPO.load('agent', device='cpu').policy.predict_values(torch.ones(1, 4)).item())"
    )
    output = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert float(output) == pytest.approx(agent.policy.predict_values(th.ones(1, 4, device=agent.device)).item(), abs=1e-6)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_features_equal_the_models_latents_for_every_space(name, algorithm):
    venv = create_noise_venv(OBSERVATION_SPACES[name], create_default_env(algorithm).action_space)
    model = pretrain_briefly(venv)
    agent = make_agent(algorithm, venv, dict(world_model=model)).learn(64)
    observations, extractor = venv.reset(), next(iter(get_extractors(agent).values()))
    tensors, _ = agent.policy.obs_to_tensor(observations)
    assert th.allclose(agent.policy.extract_features(tensors, extractor), model.encode(observations), atol=1e-6)
    if name != "discrete":
        assert th.allclose(extractor(preprocess_obs(tensors, agent.observation_space)), model.encode(observations), atol=1e-6)
    assert agent.predict(observations)[0].shape == (2,)


@pytest.mark.parametrize("algorithm", [RecurrentPPO, MaskablePPO])
def test_dict_observations_with_recurrent_and_maskable_buffers(algorithm):
    venv = create_noise_venv(OBSERVATION_SPACES["dict"], create_default_env(algorithm).action_space)
    model = pretrain_briefly(venv)
    agent = make_agent(algorithm, venv, dict(world_model=model))
    agent.learn(64, **({"use_masking": False} if algorithm is MaskablePPO else {}))
    assert agent.rollout_buffer.observations.shape[-1:] == model.latent_shape


@pytest.mark.parametrize("algorithm", [PPO, QRDQN])
def test_each_observation_is_encoded_once(algorithm, cartpole_model):
    agent, rows = make_agent(algorithm, extractor=dict(world_model=cartpole_model)), []
    for extractor in get_extractors(agent).values():
        extractor.encoder.network.register_forward_hook(lambda _, inputs, latents: rows.append(len(latents)))
    agent.learn(128)
    # The initial observation, one per step, and for a replay buffer each episode's last observation
    assert 129 <= sum(rows) <= 129 + len(agent.ep_info_buffer)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_steps": 3}, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}],
)
def test_replay_under_vec_normalize_holds_latents_of_normalized_observations(options):
    model = pretrain_briefly(VecNormalize(make_vec_env("CartPole-v1")))
    cached, raw = (
        make_agent(DQN, VecNormalize(make_vec_env("CartPole-v1")), dict(world_model=model, cache=cache), **options).learn(60)
        for cache in (True, False)
    )
    expected = model.encode(raw.env.normalize_obs(raw.replay_buffer.observations[:60, 0]))
    np.testing.assert_allclose(cached.replay_buffer.observations[:60, 0], expected.cpu(), atol=1e-5)
    assert th.allclose(flatten_weights(cached.policy), flatten_weights(raw.policy), atol=1e-5)


def test_saved_replay_buffers_load_under_the_same_encoder_only(cartpole_model, tmp_path):
    agents = [make_agent(DQN, extractor=dict(world_model=cartpole_model, cache=cache)).learn(32) for cache in (True, False)]
    for index, agent in enumerate(agents):
        agent.save_replay_buffer(tmp_path / f"{index}.pkl")
        loaded = make_agent(DQN, extractor=dict(world_model=cartpole_model))
        loaded.load_replay_buffer(tmp_path / f"{index}.pkl")
        loaded.learn(48)
        np.testing.assert_allclose(
            loaded.replay_buffer.observations[:32], agents[0].replay_buffer.observations[:32], atol=1e-5
        )
    for extractor in (
        dict(world_model=pretrain_briefly(create_default_env(DQN))),
        dict(world_model=cartpole_model, frozen=False),
        None,
    ):
        other = make_agent(DQN, extractor=extractor)
        other.load_replay_buffer(tmp_path / "0.pkl")
        with pytest.raises(ValueError, match="latents"):
            other.learn(48)


def test_learning_twice_and_on_a_new_env(cartpole_model):
    agent = make_agent(PPO, extractor=dict(world_model=cartpole_model)).learn(32).learn(32, reset_num_timesteps=False)
    agent.set_env(create_default_env(PPO))
    assert agent.learn(32, reset_num_timesteps=False).num_timesteps == 96


def test_her_keeps_its_buffer_class():
    env = BitFlippingEnv(4, continuous=True, max_steps=5)
    agent = make_agent(SAC, env, dict(world_model=pretrain_briefly(env)), replay_buffer_class=HerReplayBuffer).learn(48)
    assert type(agent.replay_buffer) is HerReplayBuffer and agent._n_updates


def test_invalid_options_raise_before_training(cartpole_model, pendulum_model):
    for extractor, message in (
        (dict(world_model=pendulum_model), "built for the observation space"),
        (dict(world_model=cartpole_model, frozn=True), "Did you mean 'frozen'"),
        (dict(world_model=cartpole_model, lr_scale=0.1), "frozen=False"),
        ({}, "either path or world_model"),
    ):
        with pytest.raises(ValueError, match=message):
            make_agent(PPO, extractor=extractor)
    with pytest.raises(ValueError, match="VecNormalize"):
        make_agent(PPO, VecNormalize(make_vec_env("CartPole-v1")), dict(world_model=cartpole_model)).learn(32)
