import shutil

import numpy as np
import pytest
import timm
import torch as th
from helpers import CameraEnv, create_image_space, flatten_weights, make_agent
from PIL import Image
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_lwm import PretrainCallback, WorldModel, collect_transitions, pretrain
from sb3_lwm.common.spaces import hash_rows
from sb3_lwm.models.backbone import BackboneEncoder

RESNET = "timm/resnet18.a1_in1k"


def save_backbone(directory, architecture="test_resnet"):
    timm.models._hub.save_for_hf(timm.create_model(architecture), directory, safe_serialization=True)
    return directory


def create_venv(**options):
    return VecFrameStack(make_vec_env(CameraEnv, env_kwargs=options), 3)


def create_callback(backbone, **options):
    return PretrainCallback(backbone=backbone, n_steps=40, n_updates=2, model_kwargs={"image_size": 32}, **options)


def test_features_equal_those_of_timm_with_its_own_preprocessing():
    env = CameraEnv()
    image, reference = env.reset(seed=0)[0], timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference) | {"crop_pct": 1.0})
    model = WorldModel(env.observation_space, env.action_space, "backbone", backbone=RESNET, n_channels=3).set_trainable(False)
    features = model.encoder.network.compute_features(model.encoder.scale(th.as_tensor(image[None])))
    assert th.cosine_similarity(features[:, :512], reference(transform(Image.fromarray(image))[None])) > 0.99


def test_a_saved_agent_holds_the_weights_once(tmp_path):
    agent = make_agent(SAC, create_venv(), buffer_size=50).learn(0, callback := create_callback(RESNET))
    agent.save(tmp_path / "agent.zip")
    # SB3 encodes the world model in base64
    assert (tmp_path / "agent.zip").stat().st_size < 1.5 * flatten_weights(callback.world_model).nbytes


@pytest.mark.parametrize("architecture, frozen", [("test_resnet", True), ("test_resnet", False), ("test_vit", True)])
def test_an_agent_loads_and_resumes_without_its_backbones_directory(architecture, frozen, tmp_path):
    directory = save_backbone(tmp_path / "backbone", architecture)
    options = dict(backbone=directory, n_steps=40, n_updates=2, frozen=frozen)
    agent = make_agent(PPO, create_venv(has_proprioception=True), n_epochs=1).learn(32, PretrainCallback(**options))
    agent.save(tmp_path / "agent")
    shutil.rmtree(directory)
    loaded = PPO.load(tmp_path / "agent", create_venv(has_proprioception=True))
    actions = [item.predict(agent._last_obs, deterministic=True)[0] for item in (agent, loaded)]
    np.testing.assert_allclose(*actions, atol=1e-6)
    extractor = loaded.learn(32, PretrainCallback(**options)).policy.features_extractor
    trained, pretrained = (item.encoder.network.branches[0].backbone for item in (extractor, extractor.world_model))
    assert (
        all(th.equal(trained.state_dict()[name].cpu(), weight.cpu()) for name, weight in pretrained.named_parameters())
        == frozen
    )
    for name, statistics in pretrained.named_buffers():
        assert th.equal(trained.get_buffer(name).cpu(), statistics.cpu())


def test_each_frame_is_encoded_once(tmp_path, monkeypatch):
    digests, run_backbone = [], BackboneEncoder._run_backbone

    def record_frames(self, frames):
        digests.extend(hash_rows(frames.cpu().numpy()))
        return run_backbone(self, frames)

    monkeypatch.setattr(BackboneEncoder, "_run_backbone", record_frames)
    data = collect_transitions(create_venv(), 100, seed=0)
    model = pretrain(data, "backbone", model_kwargs={"backbone": save_backbone(tmp_path), "image_size": 32}, n_updates=20)
    assert 80 < len(digests) == len(set(digests))
    digests.clear()
    make_agent(PPO, create_venv(), dict(world_model=model)).learn(64)
    assert 50 < len(digests) == len(set(digests))


def test_parameters_of_another_backbone_are_refused(tmp_path):
    first, second = (
        make_agent(PPO, create_venv(), seed=seed).learn(0, create_callback(save_backbone(tmp_path / str(seed))))
        for seed in range(2)
    )
    first.set_parameters(first.get_parameters())
    with pytest.raises(RuntimeError, match="another backbone"):
        first.set_parameters(second.get_parameters())


@pytest.mark.parametrize("name", ["resnet1800", "./missing/directory", "resnet18.missing_tag"])
def test_an_unknown_backbone_is_refused_before_collection(name):
    agent = make_agent(PPO, env := CameraEnv())
    with pytest.raises(ValueError, match="backbone="):
        agent.learn(0, create_callback(name))
    assert env.steps == 0


@pytest.mark.parametrize("architecture", ["test_efficientnet", "test_convnext", "test_byobnet", "test_mambaout", "test_nfnet"])
def test_other_families_of_backbones_encode_grayscale_stacks(architecture, tmp_path):
    space = create_image_space(2, 30, 40)
    model = WorldModel(
        space, CameraEnv.action_space, "backbone", backbone=save_backbone(tmp_path, architecture), image_size=64
    )
    model.save(tmp_path / "model.lwm")
    observations = space.sample()[None]
    th.testing.assert_close(WorldModel.load(tmp_path / "model.lwm").encode(observations), model.encode(observations))
