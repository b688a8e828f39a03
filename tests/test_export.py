"""An exported policy equals the policy at any batch size, or the export is refused."""

import io
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
import timm
import torch as th
from gymnasium import spaces
from helpers import ACTION_SPACES, OBSERVATION_SPACES, CameraEnv, create_image_space, create_noise_venv, make_agent
from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from sb3_lwm import (
    ExportablePolicy,
    ImaginationCallback,
    PlainExtractor,
    PretrainCallback,
    WorldModel,
    collect_transitions,
    pretrain,
)
from sb3_lwm.common.spaces import build_tree, get_leaves_by_key, to_tensors

pytestmark = pytest.mark.filterwarnings("ignore")
# One Dict covers every space type, since each export takes seconds
ALL_SPACES = spaces.Dict({name: space for name, space in OBSERVATION_SPACES.items() if name not in ("dict", "channels first")})


class PolicyOutputs(nn.Module):
    """Takes one tensor for each observation key, and returns the features and the value."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, *leaves):
        observations = build_tree(dict(zip(get_leaves_by_key(self.policy.observation_space), leaves, strict=True)))
        return th.cat([self.policy.extract_features(observations), self.policy.predict_values(observations)], dim=1)


def export_module(exporter, module, example):
    """:return: the exported graph as a function of tensors"""
    batch = th.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in example),)
    if exporter == "torch.export":
        return th.export.export(module, example, dynamic_shapes=shapes).module()
    names = [f"input_{index}" for index in range(len(example))]
    if exporter == "onnx":
        graph = th.onnx.export(
            module, example, input_names=names, dynamic_shapes=shapes, verbose=False
        ).model_proto.SerializeToString()
    else:
        file = io.BytesIO()
        th.onnx.export(module, example, file, input_names=names, dynamic_axes={name: [0] for name in names}, dynamo=False)
        graph = file.getvalue()
    session = onnxruntime.InferenceSession(graph)
    return lambda *leaves: th.as_tensor(
        session.run(None, {name: leaf.numpy() for name, leaf in zip(names, leaves, strict=True)})[0]
    )


def assert_export_matches(exporter, policy, observations):
    leaves = get_leaves_by_key(policy.obs_to_tensor(observations)[0]).values()
    module = PolicyOutputs(policy).eval()
    exported = export_module(exporter, module, tuple(leaf[:2].clone() for leaf in leaves))
    for rows in (slice(2, 3), slice(3, 8)):
        batch = [leaf[rows] for leaf in leaves]
        th.testing.assert_close(exported(*batch), module(*batch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("extractor, exporter", [("frozen", "onnx"), ("fine-tuned", "torch.export"), ("plain", "legacy onnx")])
def test_every_observation_space_exports(extractor, exporter):
    # The default ONNX exporter is slow, and starts with torch.export
    venv = create_noise_venv(OBSERVATION_SPACES["dict"] if exporter == "onnx" else ALL_SPACES, spaces.Discrete(2), n_envs=8)
    if extractor == "plain":
        options = dict(policy_kwargs=dict(features_extractor_class=PlainExtractor))
    else:
        model = pretrain(collect_transitions(venv, 64, seed=0), n_updates=1, batch_size=8, seed=0, device="cpu")
        options = dict(extractor=dict(world_model=model, frozen=extractor == "frozen"))
    assert_export_matches(exporter, make_agent(PPO, venv, device="cpu", **options).policy, venv.reset())


@pytest.mark.parametrize("exporter", ["torch.export", "legacy onnx"])
@pytest.mark.parametrize("encoder", ["keypoints", "grid"])
def test_the_keypoint_and_grid_encoders_export(encoder, exporter):
    venv = create_noise_venv(create_image_space(2, 10, 12), spaces.Discrete(2))
    model = WorldModel(venv.observation_space, venv.action_space, encoder)
    rng = np.random.default_rng(0)
    observations = rng.integers(256, size=(8, 2, 10, 12), dtype=np.uint8) * (rng.random((8, 2, 10, 12)) < 0.1)
    # One frame has too much foreground, and one has none
    observations[3, 0], observations[4, 1] = 200, 0
    if encoder == "keypoints":
        model.encoder.network.motion_mask[0] = 0
    assert_export_matches(exporter, make_agent(PPO, venv, dict(world_model=model), device="cpu").policy, observations)


@pytest.mark.parametrize("exporter", ["torch.export", "legacy onnx"])
@pytest.mark.parametrize("encoder", ["keypoints", "motion", "backbone"])
def test_camera_encoders_export(encoder, exporter, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    venv = VecFrameStack(make_vec_env(CameraEnv, env_kwargs={"has_proprioception": True}), 2)
    data, options = (
        collect_transitions(venv, 100, seed=0),
        {"backbone": tmp_path} if encoder == "backbone" else {"max_size": 24, "encoder": encoder},
    )
    model = pretrain(data, None if encoder == "motion" else encoder, model_kwargs=options, n_updates=3, seed=0, device="cpu")
    policy = make_agent(PPO, venv, dict(world_model=model), device="cpu").policy
    assert_export_matches(exporter, policy, data.observations(data.targets[:8]))


@pytest.mark.parametrize("exporter", ["torch.export", "legacy onnx"])
def test_an_export_during_training_reads_its_input(exporter, cartpole_model):
    agent = make_agent(PPO, extractor=dict(world_model=cartpole_model), device="cpu")
    observations = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)

    def export_and_stop(*_):
        # Puts the example into the latent cache
        agent.predict(observations[:2])
        assert_export_matches(exporter, agent.policy, observations)
        return False

    assert agent.learn(32, ConvertCallback(export_and_stop)).num_timesteps == 1


@pytest.mark.parametrize("exporter", ["torch.export", "legacy onnx"])
def test_a_planning_policy_is_refused(exporter, cartpole_model):
    agent = make_agent(PPO, extractor=dict(world_model=cartpole_model, plan={"max_depth": 2}), device="cpu")
    with pytest.raises(NotImplementedError, match="Cannot export a policy with plan"):
        export_module(exporter, PolicyOutputs(agent.policy), (th.zeros(2, 4),))


def assert_actions_match(exporter, agent):
    """The exported graph gets the env's raw observations, and ``predict`` the normalized ones."""
    venv = agent.get_env()
    normalized = venv.reset()
    raw = venv.get_original_obs() if isinstance(venv, VecNormalize) else normalized
    module, example = ExportablePolicy(agent), (to_tensors(raw, th.device("cpu")),)
    if exporter == "onnx":
        session = onnxruntime.InferenceSession(th.onnx.export(module, example, verbose=False).model_proto.SerializeToString())
        actions = session.run(None, {"observations": raw})[0]
    else:
        actions = (th.export.export(module, example).module() if exporter == "torch.export" else module)(*example).numpy()
    np.testing.assert_allclose(actions, agent.predict(normalized, deterministic=True)[0], atol=1e-4)


@pytest.mark.parametrize("exporter", ["onnx", "torch.export"])
@pytest.mark.parametrize("kind", ["plain", "frozen", "fine-tuned", "imagination"])
def test_an_exported_agent_normalizes_its_observations(kind, exporter):
    callback = {
        "plain": None,
        "frozen": PretrainCallback("vae", n_steps=80, n_updates=20),
        "fine-tuned": PretrainCallback("contrastive", n_steps=80, n_updates=2, frozen=False),
        "imagination": ImaginationCallback(warmup_steps=32, update_ratio=0.02),
    }[kind]
    agent = make_agent(SAC, VecNormalize(make_vec_env("Pendulum-v1", 8), clip_obs=1.0), device="cpu").learn(64, callback)
    assert_actions_match(exporter, agent)


@pytest.mark.parametrize(
    "algorithm, action_space",
    [(PPO, name) for name in ACTION_SPACES]
    + [(MaskablePPO, "multi-binary"), (DQN, "discrete"), (QRDQN, "discrete"), (TD3, "box"), (TQC, "box")],
)
def test_an_exportable_policy_acts_as_predict_does(algorithm, action_space):
    venv = create_noise_venv(
        spaces.Dict(speed=OBSERVATION_SPACES["vector"], gear=spaces.Discrete(3)), ACTION_SPACES[action_space], 16
    )
    assert_actions_match(None, make_agent(algorithm, VecNormalize(venv, norm_obs_keys=["speed"]), device="cpu"))


def test_a_loaded_agent_is_not_exported_without_its_normalization(tmp_path):
    agent = make_agent(PPO, VecNormalize(make_vec_env("CartPole-v1")))
    agent.learn(32, PretrainCallback("contrastive", n_steps=80, n_updates=2)).save(tmp_path / "agent.zip")
    with pytest.raises(ValueError, match="pass it as vec_normalize"):
        ExportablePolicy(PPO.load(tmp_path / "agent.zip"))


@pytest.mark.parametrize("algorithm, imagines", [(PPO, False), (PPO, True), (SAC, True)])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_loaded_agent_without_an_encoder_shows_whether_it_needs_normalization(algorithm, imagines, is_normalized, tmp_path):
    venv = make_vec_env("Pendulum-v1")
    agent = make_agent(algorithm, VecNormalize(venv) if is_normalized else venv)
    agent.learn(4, [ImaginationCallback()] * imagines).save(tmp_path / "agent.zip")
    with pytest.raises(ValueError, match="pass it as vec_normalize") if is_normalized else nullcontext():
        assert ExportablePolicy(algorithm.load(tmp_path / "agent.zip"))(th.zeros(2, 3)).shape == (2, 1)
