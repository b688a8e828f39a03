"""Keypoints on color frames of any size and layout, alone or beside proprioception."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, GrayscaleObservation
from helpers import CameraEnv, create_image_space, create_noise_venv, make_agent
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_lwm import PretrainCallback, WorldModel, collect_transitions, pretrain
from sb3_lwm.analysis.report import write_report
from sb3_lwm.objectives.subspace import find_predictive_directions


def create_gray_env():
    return GrayscaleObservation(CameraEnv(), keep_dim=True)


@pytest.mark.parametrize(
    "create_env, expected",
    [
        (CameraEnv, (3, 1)),
        (lambda: VecFrameStack(make_vec_env(CameraEnv), 2), (3, 2)),
        (lambda: FrameStackObservation(CameraEnv(), 3), (3, 3)),
        (lambda: VecFrameStack(make_vec_env(create_gray_env), 3), (1, 3)),
    ],
)
def test_the_data_tells_color_from_a_frame_stack(create_env, expected, tmp_path):
    data = collect_transitions(create_env(), 200, seed=0)
    model = pretrain(data, "keypoints", n_updates=5, seed=0, device="cpu")
    model.save(tmp_path / "model.lwm")
    loaded, observations = WorldModel.load(tmp_path / "model.lwm"), data.observations(data.targets[:5])
    assert (loaded.encoder.network.n_channels, loaded.encoder.network.n_frames) == expected
    assert th.equal(loaded.encode(observations), model.encode(observations))


@pytest.mark.parametrize("n_planes", [4, 6])
def test_planes_that_are_no_frames_are_refused(n_planes):
    data = collect_transitions(create_noise_venv(create_image_space(n_planes, 16, 16), spaces.Discrete(2)), 50)
    with pytest.raises(ValueError, match="neither one grayscale or RGB frame"):
        pretrain(data, "keypoints")


@pytest.mark.parametrize("zoom", [1, 4])
def test_keypoints_find_the_moving_object_and_the_still_goal(zoom):
    env = CameraEnv(zoom)
    model = pretrain(collect_transitions(env, 400, seed=0), "keypoints", n_updates=150, batch_size=16, seed=0, device="cpu")
    encoder, errors = model.encoder.network, []
    for seed in range(100, 120):
        presence, coordinates = encoder.keypoints(model.encoder.scale(th.as_tensor(env.reset(seed=seed)[0][None])))
        detected = (coordinates[0, -1, presence[0, -1, :, 0] > 0].numpy() + 0.5) * encoder.stride / zoom - 2
        errors.append([np.abs(detected - corner).max(axis=1).min() for corner in (env.position, env.goal)])
    assert encoder.frame_shape[0] <= 128
    assert np.quantile(errors, 0.8, axis=0).max() < 0.5


def test_the_projection_keeps_the_state_and_drops_noise_and_echoes_of_the_action():
    rng = th.Generator().manual_seed(0)
    states, noise, future_noise, actions = th.randn(4, 2000, 2, generator=rng)
    # The last two features mirror an action that is repeated
    features = th.cat([states, noise, actions], dim=1)
    weight = find_predictive_directions(features, th.cat([states + actions, future_noise, actions], dim=1), actions)
    assert weight.shape == (2, 6)
    assert weight[:, 2:].abs().max() < 0.05 and abs(weight[:, :2].det().abs() - 1) < 0.1


def test_a_dict_gets_keypoints_for_its_camera_and_keeps_its_proprioception(tmp_path):
    agent = make_agent(PPO, CameraEnv(has_proprioception=True))
    agent.learn(32, callback := PretrainCallback("keypoints", 200, n_updates=10)).save(tmp_path / "agent")
    data = collect_transitions(CameraEnv(has_proprioception=True), 40, seed=0)
    observations, model = data.observations(data.targets), PPO.load(tmp_path / "agent").policy.features_extractor.world_model
    latents = model.encode(observations).cpu()
    th.testing.assert_close(latents, callback.world_model.encode(observations).cpu())
    assert latents[:, :-2].std(dim=0).max() > 0.1
    assert np.corrcoef(latents[:, -1], observations["joints"][:, 1])[0, 1] > 0.99
    write_report(model, data, tmp_path / "report.html", "camera")
    assert "Keypoints" in (tmp_path / "report.html").read_text()
