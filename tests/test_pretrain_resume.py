"""PretrainCallback discards nothing that the user configured, and ignores no option on resume."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import zoo
from gymnasium import spaces
from helpers import ALGORITHMS, create_default_env, create_image_space, create_noise_venv, flatten_weights, make_agent
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_lwm import PretrainCallback, WorldModel
from sb3_lwm.sb3.extractor import get_extractors
from sb3_lwm.sb3.initial_state import find_policy_modifications

OPTIONS = dict(n_steps=60, n_updates=3, batch_size=8)
STORED = Path(__file__).parent / "stored" / "2"


def create_callback(**options):
    return PretrainCallback(**OPTIONS | options)


def take_optimizer_step(agent, _):
    """As behavior cloning does. A fused step increments no version counter."""
    parameters = [parameter for name, parameter in agent.policy.named_parameters() if "target" not in name]
    optimizer = th.optim.Adam(parameters, fused=True)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    optimizer.zero_grad()


WEIGHT_SOURCES = {
    "set_parameters": lambda agent, teacher: agent.set_parameters(teacher.get_parameters()),
    "load_state_dict": lambda agent, teacher: agent.policy.load_state_dict(teacher.policy.state_dict()),
    "assign": lambda agent, teacher: agent.policy.load_state_dict(teacher.policy.state_dict(), assign=True),
    "load_from_vector": lambda agent, teacher: agent.policy.load_from_vector(teacher.policy.parameters_to_vector()),
    "data": lambda agent, teacher: polyak_update(teacher.policy.parameters(), agent.policy.parameters(), 1.0),
    "policy": lambda agent, teacher: setattr(agent, "policy", teacher.policy),
    "cloning": take_optimizer_step,
}


@pytest.fixture(scope="module", params=[PPO, DQN, SAC])
def teacher(request):
    return make_agent(request.param, seed=9).learn(48)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("source", WEIGHT_SOURCES)
def test_loaded_weights_are_refused_and_kept(source, seed, teacher):
    agent = make_agent(type(teacher), seed=seed)
    WEIGHT_SOURCES[source](agent, teacher)
    expected = flatten_weights(agent.policy)
    with pytest.raises(ValueError, match="would discard"):
        agent.learn(0, create_callback())
    assert th.equal(flatten_weights(agent.policy), expected)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_new_policy_is_accepted_until_weights_are_loaded(algorithm, seed):
    agent = make_agent(algorithm, seed=seed)
    agent.predict(agent.env.reset())
    assert not find_policy_modifications(agent)
    agent.set_parameters(make_agent(algorithm, seed=1).get_parameters())
    assert find_policy_modifications(agent)


class NumpyInitializedPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        self.value_net.weight.data = th.as_tensor(np.random.normal(size=self.value_net.weight.shape), dtype=th.float32)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    "algorithm, policy, observation_space, options",
    [
        (PPO, "MlpPolicy", spaces.Box(-1, 1, (3,)), dict(use_sde=True)),
        (SAC, "MlpPolicy", spaces.Box(-1, 1, (3,)), dict(use_sde=True, n_steps=3, buffer_size=10)),
        (PPO, "CnnPolicy", create_image_space(1, 36, 36), dict(policy_kwargs=dict(share_features_extractor=False))),
        (
            SAC,
            "MultiInputPolicy",
            spaces.Dict(image=create_image_space(1, 36, 36), gear=spaces.Discrete(3)),
            dict(buffer_size=10),
        ),
        (PPO, NumpyInitializedPolicy, spaces.Box(-1, 1, (3,)), {}),
    ],
)
def test_new_policy_variants_are_accepted(algorithm, policy, observation_space, options, seed):
    agent = algorithm(policy, create_noise_venv(observation_space, spaces.Box(-1, 1, (2,))), seed=seed, **options)
    assert not find_policy_modifications(agent)


def test_a_new_policy_is_accepted_after_a_seed_change():
    agent = make_agent(PPO)
    agent.seed = 5
    assert not find_policy_modifications(agent)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_policy_is_refused_after_a_write_through_data(seed):
    agent = make_agent(PPO, seed=seed)
    agent.policy.action_net.weight.data.mul_(0.5)
    assert find_policy_modifications(agent) == ["policy.action_net.weight"]


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_a_seeded_policy_is_refused_after_all_its_random_weights_are_overwritten(algorithm):
    agent = make_agent(algorithm)
    for parameter, source in zip(agent.policy.parameters(), make_agent(algorithm, seed=1).policy.parameters(), strict=True):
        parameter.data.copy_(source.data)
    with pytest.raises(ValueError, match="would discard"):
        agent.learn(0, create_callback())


def test_the_check_changes_no_generator_and_no_env_seed():
    agent = make_agent(DQN)
    agent.env.reset()
    np.random.seed(3)
    torch_state, numpy_state = th.get_rng_state(), np.random.get_state()
    find_policy_modifications(agent)
    assert th.equal(th.get_rng_state(), torch_state) and agent.env._seeds == [None]
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_new_policies_are_accepted_in_threads():
    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(lambda seed: find_policy_modifications(make_agent(DQN, seed=seed)), range(6)))


@pytest.mark.parametrize(
    "modify, name",
    [
        (lambda policy: setattr(policy, "optimizer", th.optim.SGD(policy.parameters())), "policy.optimizer"),
        (lambda policy: policy.optimizer.param_groups[0].update(weight_decay=0.1), "policy.optimizer"),
        (lambda policy: policy.value_net.requires_grad_(False), "policy.value_net.weight"),
        (lambda policy: policy.mlp_extractor.policy_net.append(th.nn.Dropout()), "policy.mlp_extractor.policy_net.4"),
        (lambda policy: policy.action_net.register_forward_hook(print), "policy.action_net"),
        (lambda policy: policy.action_net.bias.data.fill_(1), "policy.action_net.bias"),
    ],
)
def test_a_modified_policy_is_refused_by_name(modify, name):
    agent = make_agent(PPO, seed=None)
    modify(agent.policy)
    with pytest.raises(ValueError, match=name):
        agent.learn(0, create_callback())


def test_an_extractor_from_the_policy_class_or_with_options_is_refused():
    class CustomExtractor(FlattenExtractor):
        pass

    class CustomPolicy(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs | dict(features_extractor_class=CustomExtractor))

    with pytest.raises(ValueError, match="CustomExtractor"):
        PPO(CustomPolicy, "CartPole-v1").learn(0, create_callback())
    venv = create_noise_venv(spaces.Dict(speed=spaces.Box(-1, 1)), spaces.Discrete(2))
    agent = make_agent(PPO, venv, policy_kwargs=dict(features_extractor_kwargs=dict(cnn_output_dim=8)))
    with pytest.raises(ValueError, match="cnn_output_dim"):
        agent.learn(0, create_callback())


def test_attributes_outside_the_policy_are_kept():
    class CustomBuffer(RolloutBuffer):
        pass

    ppo, dqn, sac = map(make_agent, (PPO, DQN, SAC))
    ppo.rollout_buffer, ppo.lr_schedule = CustomBuffer(32, ppo.observation_space, ppo.action_space), lambda _: 0.125
    dqn.exploration_schedule = lambda _: 0.25
    sac.log_ent_coef.data.fill_(-3)
    for agent in (ppo, dqn, sac):
        agent.learn(8, create_callback())
    assert type(ppo.rollout_buffer) is CustomBuffer and ppo.policy.optimizer.param_groups[0]["lr"] == 0.125
    assert dqn.exploration_rate == 0.25 and sac.log_ent_coef == -3


@pytest.mark.parametrize("frozen", [True, False])
def test_a_loaded_replay_buffer_is_kept(frozen, tmp_path):
    source, agent, callback = make_agent(DQN).learn(20), make_agent(DQN), create_callback(frozen=frozen)
    source.save_replay_buffer(tmp_path / "buffer")
    agent.load_replay_buffer(tmp_path / "buffer")
    agent.learn(4, callback)
    observations = source.replay_buffer.observations[:20, 0]
    expected = callback.world_model.encode(observations).cpu() if frozen else observations
    assert agent.replay_buffer.size() == 24
    np.testing.assert_allclose(agent.replay_buffer.observations[:20, 0], expected, atol=1e-5)


class InterruptOnStep(gym.Wrapper):
    def step(self, action):
        raise KeyboardInterrupt


def test_an_agent_that_was_interrupted_in_pretraining_resumes(tmp_path):
    entry = zoo.create_entry(zoo.create_pretrain_item(**OPTIONS), n_epochs=1)
    interrupted = zoo.train(tmp_path, entry | {"env_wrapper": "test_pretrain_resume.InterruptOnStep"}) / "CartPole-v1.zip"
    assert not get_extractors(PPO.load(interrupted))
    assert get_extractors(PPO.load(zoo.train(tmp_path, entry, "-i", interrupted, "--seed", 2) / "CartPole-v1.zip"))


SAVED_OPTIONS = dict(frozen=False, seed=1, model_kwargs=dict(latent_dim=4))


@pytest.fixture(scope="module")
def agent_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("resume") / "agent.zip"
    make_agent(PPO).learn(0, create_callback(**SAVED_OPTIONS)).save(path)
    return path


@pytest.mark.parametrize(
    "name, value",
    dict(
        objective="vae",
        n_steps=61,
        repeat_probability=0.5,
        seed=2,
        model_kwargs={},
        objective_kwargs=dict(margin=3),
        n_updates=4,
        batch_size=9,
        learning_rate=0.1,
        held_out=0.2,
        frozen=True,
        lr_scale=0.5,
        warmup_steps=1,
        model_updates=1,
    ).items(),
)
def test_a_changed_option_is_refused_on_resume(name, value, agent_path):
    with pytest.raises(ValueError, match=f"cannot apply .*{name}"):
        PPO.load(agent_path, create_default_env(PPO)).learn(0, create_callback(**SAVED_OPTIONS | {name: value}))


@pytest.mark.filterwarnings("error")
def test_equivalent_options_resume_and_save_path_is_written(agent_path, tmp_path):
    equivalent = dict(n_steps="6e1", seed=None, lr_scale=1, model_kwargs=dict(latent_dim="4", encoder="flat"))
    callback = create_callback(**SAVED_OPTIONS | equivalent, save_path=tmp_path / "model.lwm", cache_dir=tmp_path)
    agent = PPO.load(agent_path, create_default_env(PPO), "cpu").learn(0, callback)
    assert th.equal(
        flatten_weights(WorldModel.load(tmp_path / "model.lwm")), flatten_weights(agent.policy.features_extractor.world_model)
    )


def test_an_agent_without_recorded_options_is_checked_against_its_model():
    agent = PPO.load(STORED / "fine_tuned.zip", create_default_env(PPO), "cpu")
    model = agent.policy.features_extractor.world_model
    unchanged = dict(objective=model.trained_with.name, model_kwargs=dict(latent_dim=model.latent_shape[0]), frozen=False)
    agent.learn(0, PretrainCallback()).learn(0, PretrainCallback(**unchanged))
    with pytest.warns(UserWarning, match=r"does not apply \['n_steps'\]"):
        agent.learn(0, PretrainCallback(n_steps=5))
    for name, value in dict(frozen=True, objective="inverse", model_kwargs=dict(latent_dim=99)).items():
        with pytest.raises(ValueError, match=f"cannot apply {name}"):
            agent.learn(0, PretrainCallback(**{name: value}))


def test_normalized_integers_under_a_frame_stack_are_refused():
    venv = create_noise_venv(spaces.Box(0, 9, (2,), np.int32), spaces.Discrete(2))
    with pytest.raises(ValueError, match="dtype=int32"):
        make_agent(PPO, VecFrameStack(VecNormalize(venv), 2)).learn(0, create_callback())
    make_agent(PPO, VecFrameStack(VecNormalize(venv, norm_obs=False), 2)).learn(0, create_callback())


def test_off_policy_with_normalization_under_a_frame_stack_is_refused_before_collecting():
    agent = make_agent(SAC, VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1")), 2))
    with pytest.raises(ValueError, match=r"(?i)normaliz"):
        agent.learn(48, create_callback())
    assert not hasattr(agent, "pretraining")
