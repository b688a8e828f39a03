"""The interfaces of ``Encoder`` and ``Dynamics``, through custom subclasses."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ACTION_SPACES, create_image_space, flatten_weights, make_agent
from stable_baselines3 import DQN, PPO
from torch import nn

from sb3_lwm import CuriosityCallback, ImaginationVecEnv, WorldModel, collect_transitions, pretrain
from sb3_lwm.common.actions import decode_actions, encode_actions
from sb3_lwm.common.migrations import migrate_keys
from sb3_lwm.models import Dynamics, Encoder, Prediction
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.sb3.callbacks.model_updates import ModelUpdateCallback

VECTOR, IMAGE, ACTIONS = spaces.Box(-1, 1, (4,)), create_image_space(3, 48, 48), spaces.Discrete(2)


class BackboneEncoder(Encoder):
    def __init__(self, observation_space):
        super().__init__()
        self.latent_shape = (4,)
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False)
        self.backbone.load_state_dict(create_backbone_state(self.backbone))
        self.head = nn.Linear(8, 4)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))


def create_backbone_state(backbone):
    return {name: th.arange(tensor.numel()).view(tensor.shape).sin() + 1 for name, tensor in backbone.state_dict().items()}


class SpatialEncoder(Encoder):
    def __init__(self, observation_space):
        super().__init__()
        self.latent_shape = observation_space.shape


class NoisyDynamics(Dynamics):
    def __init__(self, latent_spec, action_space, noise_std: float = 1.0):
        super().__init__()
        self.latent_spec, self.noise_std = latent_spec, noise_std
        self.linear = nn.Linear(latent_spec.shape[0] + spaces.flatdim(action_space), latent_spec.shape[0] + 2)

    def forward(self, latents, actions):
        outputs = self.linear(th.cat([latents, actions], dim=1))
        return Prediction(outputs[:, 2:], outputs[:, 0], outputs[:, 1] - 30)

    def sample(self, latents, actions):
        return self(latents, actions)._replace(latents=latents + self.noise_std * th.randn_like(latents))


@pytest.fixture(scope="module")
def data():
    return collect_transitions(gym.make("CartPole-v1"), 100, seed=0)


@pytest.mark.parametrize("stage", ["pretraining", "refitting", "fine-tuning", "off-policy fine-tuning", "curiosity"])
def test_frozen_backbone_stays_frozen(stage, data, monkeypatch):
    model = pretrain(data, model_kwargs={"encoder": BackboneEncoder}, n_updates=2, seed=0)
    initial, trained = model.encoder.network, None
    if stage == "pretraining":
        initial, trained = BackboneEncoder(VECTOR), initial
    elif stage == "refitting":
        trained = pretrain(data, start_from=pickle.loads(pickle.dumps(model)), n_updates=2).encoder.network
    elif stage == "curiosity":
        trained = make_agent(PPO).learn(64, CuriosityCallback(world_model=model)).curiosity.model.encoder.network
    else:
        monkeypatch.setattr(ModelUpdateCallback, "update_interval", 16)
        extractor = dict(world_model=model, frozen=False, model_updates=1)
        agent = make_agent(PPO if stage == "fine-tuning" else DQN, extractor=extractor).learn(64)
        assert agent.fine_tuning["optimizer_states"]
        trained = getattr(agent.policy, "q_net", agent.policy).features_extractor.encoder.network
    assert th.equal(flatten_weights(trained.backbone), flatten_weights(initial.backbone))
    assert not th.equal(flatten_weights(trained.head), flatten_weights(initial.head))


def test_set_trainable_skips_the_frozen_part():
    model = copy.deepcopy(WorldModel(VECTOR, ACTIONS, BackboneEncoder).set_trainable(False))
    assert not any(parameter.requires_grad for parameter in model.parameters()) and not model.dynamics.training
    model.set_trainable(True)
    assert all(parameter.requires_grad != (".backbone." in name) for name, parameter in model.named_parameters())
    assert all(module.training != (".backbone" in name) for name, module in model.named_modules())


def test_custom_dynamics_are_trained_stored_and_sampled_in_imagination(data, tmp_path):
    model_kwargs = dict(dynamics=NoisyDynamics, noise_std="1e-3", latent_dim=3)
    model = pretrain(data, "predictive", model_kwargs=model_kwargs, n_updates=2, seed=0)
    model.save(tmp_path / "model.lwm")
    for loaded in (WorldModel.load(tmp_path / "model.lwm"), pickle.loads(pickle.dumps(model))):
        assert loaded.dynamics.noise_std == 0.001 and th.equal(flatten_weights(loaded), flatten_weights(model))
    assert model.dynamics.latent_spec.group_sizes == (1, 1, 1) and not model.is_builtin
    imagination = ImaginationVecEnv(model, data, horizon=10**9)
    latents = imagination.reset()
    assert (imagination.step(np.zeros(64, dtype=int))[0] - latents).std() == pytest.approx(0.001, rel=0.3)


@pytest.mark.parametrize(
    "encoder, dynamics, message",
    [
        ("flat", "grid", r"GridDynamics needs binary latents with ndim=3, but FlatEncoder has latent_shape=\(256,\)"),
        ("grid", "dense", "DenseDynamics needs latents with ndim=1"),
        (SpatialEncoder, None, "has_binary_latents=False"),
        ("flat", "dens", "Did you mean 'dense'"),
    ],
)
def test_incompatible_dynamics_are_refused(encoder, dynamics, message):
    with pytest.raises(ValueError, match=message):
        WorldModel(IMAGE, ACTIONS, encoder, dynamics=dynamics)


def test_identity_encoder_concatenates_raw_features_and_declares_one_hot_groups():
    space = spaces.Dict(
        position=spaces.Box(0, 1000, (2,), np.float64),
        gear=spaces.Discrete(3, start=1),
        lights=spaces.MultiBinary(2),
        modes=spaces.MultiDiscrete([2, 2]),
    )
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)
    model_kwargs = dict(encoder="identity", dynamics=NoisyDynamics)
    model = pretrain(collect_transitions(env, 50, seed=0), model_kwargs=model_kwargs, n_updates=2, seed=0)
    batch = dict(position=[[5000.0, 7.0]], gear=[3], lights=[[0, 1]], modes=[[1, 0]])
    latents = pickle.loads(pickle.dumps(model)).encode({key: np.array(value) for key, value in batch.items()})
    assert latents.dtype == th.float32 and latents.tolist() == [[0, 0, 1, 0, 1, 0, 1, 1, 0, 5000, 7]]
    assert model.dynamics.latent_spec.group_sizes == (3, 1, 1, 2, 2, 1, 1)


@pytest.mark.parametrize("encoder, expected", [("flat", True), (FlatEncoder, True), ("keypoints", False), ("identity", False)])
def test_encoder_declares_the_default_of_center_images(encoder, expected):
    assert WorldModel(IMAGE, ACTIONS, encoder).options["center_images"] is expected


@pytest.mark.parametrize(
    "name, value",
    dict(foreground_threshold=0.9, max_foreground_fraction=0.0, velocity_scale=1.0, offset_scale=1.0).items(),
)
def test_keypoint_options_change_the_latent(name, value):
    stacks = np.zeros((1, 2, 16, 16), dtype=np.uint8)
    stacks[0, 0, 2, 2] = stacks[0, 1, 3, 3] = stacks[0, 1, 13, 3] = 200
    models = [
        WorldModel(create_image_space(2, 16, 16), ACTIONS, "keypoints", n_keypoints=2, **options)
        for options in ({}, {name: value})
    ]
    for model in models:
        # Assigns by the scaled row
        model.encoder.network.assignment_network = nn.Linear(27, 2, bias=False).requires_grad_(False)
        model.encoder.network.assignment_network.weight.zero_()[0, 25] = 1
    assert not th.equal(models[0].encode(stacks), models[1].encode(stacks))


@pytest.mark.parametrize(
    "space",
    [
        *ACTION_SPACES.values(),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -2]]),
        spaces.MultiBinary([2, 2]),
        spaces.Box(-3, 9, (2, 2), np.int64),
        spaces.Box(0, np.inf, (2,)),
    ],
    ids=str,
)
def test_decode_actions_inverts_encode_actions(space):
    actions = np.stack([space.sample() for _ in range(20)])
    features = encode_actions(th.as_tensor(actions), space)
    np.testing.assert_allclose(decode_actions(features, space), actions, atol=1e-6, strict=True)
    assert all(map(space.contains, decode_actions(5 * th.randn_like(features), space)))


def test_key_migration_keeps_the_order_and_the_old_names_of_custom_modules():
    state = {"student.dealer.weight": 0, "teacher.flips": 1, "guess.bias": 2, "dealer.unknown": 3}
    expected_keys = ["predictor_network.assignment_network.weight", "target_network.flips", "guess.bias"]
    assert list(migrate_keys(state, expected_keys)) == [*expected_keys, "dealer.unknown"]
