"""Every saved file loads without other files, and acts and resumes as the original does."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import (
    ALGORITHMS,
    CONTINUOUS_ALGORITHMS,
    OBSERVATION_SPACES,
    create_default_env,
    create_image_space,
    create_noise_venv,
    flatten_weights,
    make_agent,
)
from sb3_contrib import QRDQN, TQC, CrossQ, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_lwm import (
    CuriosityCallback,
    ImaginationVecEnv,
    PlainExtractor,
    WorldModel,
    WorldModelExtractor,
    collect_transitions,
    pretrain,
    to_real_agent,
)
from sb3_lwm.sb3.extractor import get_extractors

PLAN = {"max_depth": 2}


def perturb_model(model, submodule=""):
    """:return: a copy of ``model`` with noise on the parameters of ``submodule``"""
    perturbed = copy.deepcopy(model)
    for parameter in perturbed.get_submodule(submodule).parameters():
        parameter.detach().add_(0.1 * th.randn_like(parameter))
    return perturbed


def create_normalized_model(model, mean):
    normalized = copy.deepcopy(model)
    normalized.normalization = {"/mean": np.full(4, float(mean)), "/var": np.ones(4)}
    return normalized


def reload_agent(agent, env=None):
    file = io.BytesIO()
    agent.save(file)
    file.seek(0)
    return type(agent).load(file, env)


@th.no_grad()
def compute_outputs(network):
    """:return: the features of every extractor and the actions, on fixed observations"""
    observations = np.random.default_rng(0).normal(0, 0.1, (8, *network.observation_space.shape)).astype(np.float32)
    actions = th.as_tensor(network.predict(observations, deterministic=True)[0])
    tensors = network.obs_to_tensor(observations)[0]
    features = [module(tensors) for module in network.modules() if isinstance(module, BaseFeaturesExtractor)]
    return th.cat([output.flatten().float().cpu() for output in (actions, *features)])


def assert_same_outputs(actual, expected):
    th.testing.assert_close(compute_outputs(actual), compute_outputs(expected))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_save_method_is_independent_of_the_model_file(algorithm, cartpole_model, pendulum_model, tmp_path):
    is_continuous = algorithm in CONTINUOUS_ALGORITHMS
    model, path = pendulum_model if is_continuous else cartpole_model, tmp_path / "model.bin"
    options = dict(path=path, frozen=False, lr_scale=0.5) if is_continuous else dict(path=str(path), plan=PLAN)
    model.save(path)
    agent = make_agent(algorithm, extractor=options)
    perturb_model(model).save(path)
    other = make_agent(algorithm, extractor=options)
    path.unlink()
    assert not th.allclose(compute_outputs(other.policy), compute_outputs(agent.policy))
    assert_same_outputs(reload_agent(agent).policy, agent.policy)

    agent.learn(44 if is_continuous else 4)
    other.set_parameters(agent.get_parameters())
    for restored in (reload_agent(agent), other, reload_agent(other)):
        assert_same_outputs(restored.policy, agent.policy)
    networks = [getattr(agent.policy, name, None) for name in ("actor", "q_net", "quantile_net")]
    for network in filter(None, [agent.policy, *networks]):
        network.save(tmp_path / "network")
        assert_same_outputs(type(network).load(tmp_path / "network"), network)


def test_copies_and_checkpoints_made_during_training_act_the_same(cartpole_model, tmp_path):
    agent, copies = make_agent(PPO, extractor=dict(world_model=cartpole_model, plan=PLAN), learning_rate=0), []
    callbacks = [
        CheckpointCallback(32, tmp_path, "checkpoint"),
        EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=32, best_model_save_path=tmp_path, verbose=0),
        ConvertCallback(
            lambda *_: bool(copies) or not copies.extend([copy.deepcopy(agent.policy), pickle.dumps(agent.policy)])
        ),
    ]
    agent.learn(32, callbacks)
    loaded = [PPO.load(tmp_path / name).policy for name in ("checkpoint_32_steps", "best_model")]
    for policy in (copies[0], pickle.loads(copies[1]), *loaded):
        assert policy.features_extractor.cache is None
        assert_same_outputs(policy, agent.policy)


def test_changing_the_arguments_after_construction_does_not_change_the_saved_agent(cartpole_model):
    options = dict(world_model=copy.deepcopy(cartpole_model))
    agent = make_agent(PPO, extractor=options)
    options["world_model"].reward_scale.add_(1)
    options["plan"] = True
    assert th.equal(
        flatten_weights(reload_agent(agent).policy.features_extractor.world_model), flatten_weights(cartpole_model)
    )


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_an_agent_saved_after_an_interrupt_inside_the_optimizer_step_resumes(algorithm, cartpole_model, pendulum_model):
    model = pendulum_model if algorithm is SAC else cartpole_model
    agent = make_agent(algorithm, extractor=dict(world_model=model, frozen=False, lr_scale=0)).learn(44)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = getattr(agent.policy, "actor", agent.policy).optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(4, reset_num_timesteps=False)
    hook.remove()
    for resumed in (reload_agent(agent, create_default_env(algorithm)), agent):
        before = flatten_weights(resumed.policy)
        resumed.learn(4, reset_num_timesteps=False)
        assert not th.equal(flatten_weights(resumed.policy), before)
        for extractor in get_extractors(resumed).values():
            th.testing.assert_close(flatten_weights(extractor.encoder), flatten_weights(model.encoder))


class NestingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, model_path, frozen):
        super().__init__(observation_space, 5)
        self.gain = nn.Parameter(th.ones(()))
        self.inner = WorldModelExtractor(observation_space, path=model_path, frozen=frozen)
        self.head = nn.Linear(self.inner.features_dim, 5)

    def forward(self, observations):
        return self.head(self.inner(self.gain * observations))


class ExtractorSubclass(WorldModelExtractor):
    def __init__(self, observation_space, model_path, frozen):
        super().__init__(observation_space, path=model_path, frozen=frozen)
        self.gain = nn.Parameter(th.ones(()))

    def forward(self, observations):
        return super().forward(self.gain * observations).tanh()


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("extractor_class", [NestingExtractor, ExtractorSubclass])
def test_a_custom_extractor_is_trained_and_loads(extractor_class, algorithm, frozen, cartpole_model, tmp_path):
    cartpole_model.save(tmp_path / "model.lwm")
    options = dict(model_path=tmp_path / "model.lwm", frozen=frozen)
    agent = make_agent(
        algorithm, policy_kwargs=dict(features_extractor_class=extractor_class, features_extractor_kwargs=options)
    )
    (tmp_path / "model.lwm").unlink()
    agent.learn(44)
    assert getattr(agent.policy, "q_net", agent.policy).features_extractor.gain != 1
    assert (
        th.equal(flatten_weights(next(iter(get_extractors(agent).values())).encoder), flatten_weights(cartpole_model.encoder))
        == frozen
    )
    loaded = reload_agent(agent, create_default_env(algorithm))
    assert th.equal(flatten_weights(loaded.policy), flatten_weights(agent.policy))
    loaded.learn(4)


def test_forward_of_a_plain_extractor_subclass_is_called():
    class NegatedExtractor(PlainExtractor):
        def forward(self, observations):
            return -1 - super().forward(observations)

    policy = make_agent(PPO, policy_kwargs=dict(features_extractor_class=NegatedExtractor)).policy
    assert policy.extract_features(th.ones(2, 4, device=policy.device)).max() <= -1


def test_a_custom_extractor_refuses_unscaled_images(tmp_path):
    venv = create_noise_venv(create_image_space(1, 8, 8), gym.spaces.Discrete(2))
    WorldModel(venv.observation_space, venv.action_space).save(tmp_path / "model.lwm")
    options = dict(features_extractor_kwargs=dict(model_path=tmp_path / "model.lwm", frozen=True), normalize_images=False)
    with pytest.raises(ValueError, match="normalize_images=False"):
        make_agent(PPO, venv, policy_kwargs=dict(features_extractor_class=NestingExtractor, **options)).learn(32)


def test_an_empty_dict_of_plan_options_plans(cartpole_model):
    assert WorldModelExtractor(cartpole_model.observation_space, world_model=cartpole_model, plan={}).search is not None
    with pytest.raises(ValueError, match="frozen=True"):
        WorldModelExtractor(cartpole_model.observation_space, world_model=cartpole_model, plan={}, frozen=False)


def test_a_search_option_without_effect_is_refused():
    venv = create_noise_venv(create_image_space(1, 8, 8), gym.spaces.Discrete(2))
    model = WorldModel(venv.observation_space, venv.action_space, "grid")
    with pytest.raises(ValueError, match="resolution"):
        make_agent(PPO, venv, dict(world_model=model, plan={"resolution": 0.1})).learn(32)


def test_parameters_that_do_not_determine_the_features_are_refused(cartpole_model):
    models = [cartpole_model, *(create_normalized_model(perturb_model(cartpole_model), mean) for mean in (0, 1))]
    agents = [make_agent(PPO, extractor=dict(world_model=model)) for model in models]
    for source, target in ((0, 1), (1, 0), (1, 2)):
        with pytest.raises(RuntimeError, match="VecNormalize statistics"):
            agents[target].set_parameters(agents[source].get_parameters())
    source, target = (make_agent(PPO, extractor=dict(world_model=perturb_model(cartpole_model), plan=PLAN)) for _ in range(2))
    without_dynamics = {key: value for key, value in source.policy.state_dict().items() if "world_model" not in key}
    source.policy.load_state_dict(without_dynamics)
    with pytest.raises(RuntimeError, match="without the dynamics"):
        target.policy.load_state_dict(without_dynamics)


def test_training_continues_on_another_encoder_from_set_parameters(cartpole_model):
    models = cartpole_model, perturb_model(cartpole_model)
    agent, other = (make_agent(PPO, extractor=dict(world_model=model)) for model in models)
    agent.learn(32).set_parameters(other.get_parameters())
    first_observation = agent._last_obs.copy()
    agent.learn(32, reset_num_timesteps=False)
    np.testing.assert_allclose(agent.rollout_buffer.observations[:1], models[1].encode(first_observation).cpu(), atol=1e-5)


def test_frozen_extractors_with_different_weights_share_no_cache(cartpole_model):
    agent = make_agent(DQN, extractor=dict(world_model=cartpole_model))
    agent.q_net_target.features_extractor.encoder.load_state_dict(perturb_model(cartpole_model).encoder.state_dict())
    assert type(agent.learn(4).replay_buffer) is ReplayBuffer


@pytest.mark.parametrize("difference", ["dynamics", "search options", "statistics", "epsilon", "curiosity"])
def test_a_latent_replay_buffer_is_refused_under_other_settings(difference, cartpole_model, tmp_path):
    def create_agent(model=cartpole_model, plan=PLAN, mean=0, epsilon=1e-8):
        venv = VecNormalize(make_vec_env("CartPole-v1"), epsilon=epsilon)
        return make_agent(DQN, venv, dict(world_model=create_normalized_model(model, mean), plan=plan))

    create_agent().learn(4).save_replay_buffer(tmp_path / "buffer")
    changes = {
        "dynamics": dict(model=perturb_model(cartpole_model, "dynamics")),
        "search options": dict(plan={"max_depth": 3}),
        "statistics": dict(mean=1),
        "epsilon": dict(epsilon=1.0),
    }
    same, other = create_agent(plan={"max_width": 128} | PLAN), create_agent(**changes.get(difference, {}))
    for agent in (same, other):
        agent.load_replay_buffer(tmp_path / "buffer")
    assert same.learn(4).replay_buffer.size() == 8
    with pytest.raises(ValueError, match="holds latents"):
        other.learn(4, CuriosityCallback() if difference == "curiosity" else None)


@pytest.mark.parametrize("saved_cache, cache", [(True, True), (True, False), (False, True)])
def test_a_replay_buffer_can_be_loaded_during_training(saved_cache, cache, cartpole_model, tmp_path):
    source = make_agent(DQN, extractor=dict(world_model=cartpole_model, cache=saved_cache)).learn(32)
    source.save_replay_buffer(tmp_path / "buffer")
    agent = make_agent(DQN, extractor=dict(world_model=cartpole_model, cache=cache), seed=1)
    agent.learn(44, ConvertCallback(lambda *_: agent.num_timesteps != 38 or not agent.load_replay_buffer(tmp_path / "buffer")))
    stored = source.replay_buffer.observations[:32, 0]
    expected = stored if saved_cache else cartpole_model.encode(stored).cpu()
    assert agent.replay_buffer.size() == 36
    np.testing.assert_allclose(agent.replay_buffer.observations[:32, 0], expected, atol=1e-5)


def create_updating_agent(model):
    extractor = dict(world_model=model, frozen=False, model_updates=3)
    return make_agent(PPO, make_vec_env("CartPole-v1", 32), extractor, n_steps=32, batch_size=1024, n_epochs=1)


def count_model_updates(agent):
    return int(agent.fine_tuning["optimizer_states"]["features_extractor"]["optimizer0/step"])


def test_model_updates_in_a_loop_of_learn_calls_equal_those_of_one_call(cartpole_model):
    single_call, looped = create_updating_agent(cartpole_model).learn(5 * 1024), create_updating_agent(cartpole_model)
    for _ in range(5):
        looped.learn(1024, reset_num_timesteps=False)
    assert count_model_updates(looped) == count_model_updates(single_call) == 6
    th.testing.assert_close(flatten_weights(looped.policy), flatten_weights(single_call.policy))


@pytest.mark.parametrize("reloads", [False, True])
def test_model_updates_continue_across_env_resets_and_loads(reloads, cartpole_model):
    agent = create_updating_agent(cartpole_model)
    for _ in range(4):
        agent = (reload_agent(agent, agent.env) if reloads else agent).learn(1024)
    # Without a load, the last rollout's data is pending until the next call
    assert count_model_updates(agent) == (6 if reloads else 4)


def test_target_networks_get_no_model_updates(pendulum_model):
    agent = make_agent(TD3, extractor=dict(world_model=pendulum_model, frozen=False, model_updates=1)).learn(1)
    assert set(agent.fine_tuning["models"]) == {"actor.features_extractor", "critic.features_extractor"}


@pytest.mark.parametrize("algorithm", [PPO, QRDQN, RecurrentPPO, SAC, TD3, TQC, CrossQ])
def test_the_real_agent_keeps_the_training_state_and_accepts_any_env_count(algorithm, cartpole_model, pendulum_model):
    model = pendulum_model if algorithm in CONTINUOUS_ALGORITHMS else cartpole_model
    venv = make_vec_env(lambda: create_default_env(algorithm), 2)
    options = dict(action_noise=NormalActionNoise(np.zeros(1), np.ones(1))) if algorithm is TD3 else {}
    options |= dict(policy_kwargs=dict(lstm_hidden_size=8)) if algorithm is RecurrentPPO else {}
    imagined = make_agent(algorithm, ImaginationVecEnv(model, collect_transitions(venv, 20), n_envs=3), **options).learn(48)
    real = copy.deepcopy(to_real_agent(imagined, model))
    real.set_env(venv)
    assert type(real) is algorithm
    actual, expected = real.get_parameters(), imagined.get_parameters()
    for name, state in expected.items():
        keys = ["state"] if "optimizer" in name else state
        th.testing.assert_close([actual[name][key] for key in keys], [state[key] for key in keys], rtol=0, atol=0)
    if algorithm in (SAC, TQC, CrossQ):
        assert real.log_ent_coef == imagined.log_ent_coef != 0
    assert real.learn(8, reset_num_timesteps=False)._n_updates > imagined._n_updates


def test_the_real_agent_stores_dict_observations_and_refuses_a_custom_extractor():
    venv = create_noise_venv(OBSERVATION_SPACES["dict"], gym.spaces.Discrete(2))
    data = collect_transitions(venv, 100, seed=0)
    model = pretrain(data, n_updates=2, seed=0)
    imagination = ImaginationVecEnv(model, data, n_envs=1)
    real = to_real_agent(make_agent(DQN, imagination), model)
    real.set_env(venv)
    assert real.learn(8).replay_buffer.observations.shape[1:] == (2, *model.latent_shape)
    with pytest.raises(ValueError, match="features_extractor_class=PlainExtractor"):
        to_real_agent(make_agent(DQN, imagination, policy_kwargs=dict(features_extractor_class=PlainExtractor)), model)
