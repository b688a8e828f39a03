import itertools
import math
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import ClockEnv, create_image_space, create_noise_venv, flatten_weights
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from torch import nn

from sb3_lwm import PretrainingError, collect_transitions, pretrain
from sb3_lwm.envs import native_vec_env
from sb3_lwm.models import Encoder
from sb3_lwm.objectives import Contrastive, Loss
from sb3_lwm.training.evaluation import compute_ranking_metrics


class ShapedReward(gym.Wrapper):
    """A reward that depends on the observation and the action, whereas CartPole's is constant."""

    def step(self, action):
        angular_velocity = self.unwrapped.state[3]
        observation, _, *rest = super().step(action)
        return observation, 3.0 * (angular_velocity + action), *rest


@pytest.fixture(scope="module")
def data():
    return collect_transitions(make_vec_env("CartPole-v1", 2, wrapper_class=ShapedReward), 2000, seed=0)


@pytest.mark.parametrize("objective", ["contrastive", "vae", "predictive"])
def test_the_model_learns_the_effects_of_actions(objective, data):
    model = pretrain(data, objective, n_updates=1200, seed=0)
    test_data = collect_transitions(ShapedReward(gym.make("CartPole-v1")), 200, seed=9)
    latents, targets = (model.encode(test_data.observations(indices)) for indices in (test_data.sources, test_data.targets))
    correct, flipped = (
        (model.next(latents, actions) - targets).norm(dim=1) for actions in (test_data.actions, 1 - test_data.actions)
    )
    assert (correct < flipped).float().mean() > 0.95
    probabilities = model.termination(latents, test_data.actions)
    assert probabilities[test_data.terminated].mean() > 2 * probabilities[~test_data.terminated].mean()
    errors = model.reward(latents, test_data.actions).cpu().numpy() - test_data.rewards
    assert errors.std() < 0.2 * test_data.rewards.std() and abs(errors.mean()) < 0.1 * test_data.rewards.std()


def test_a_seed_fixes_the_model_and_logging_changes_nothing(data, tmp_path):
    state = th.get_rng_state()
    logger = configure(str(tmp_path), ["csv", "tensorboard"])
    first, repeated, other = (
        pretrain(data, "vae", n_updates=60, seed=seed, logger=log) for seed, log in ((1, None), (1, logger), (2, None))
    )
    assert th.equal(flatten_weights(first), flatten_weights(repeated)) and not th.equal(
        flatten_weights(first), flatten_weights(other)
    )
    assert th.equal(state, th.get_rng_state())
    assert {"pretrain/kl_loss", "pretrain/held_out_transition_loss"} <= set(pd.read_csv(tmp_path / "progress.csv"))
    assert list(tmp_path.glob("events.out.tfevents*"))


def test_training_resumes_from_a_copy(data):
    first = pretrain(data, "predictive", n_updates=100, seed=0)
    before = flatten_weights(first)
    second = pretrain(data, start_from=first, n_updates=100, seed=0)
    assert second.summary["held_out_prediction_loss"] < first.summary["held_out_prediction_loss"] * 0.75
    assert th.equal(before, flatten_weights(first))


def test_start_from_applies_another_objective_and_its_options(data):
    first = pretrain(data, "predictive", n_updates=2, seed=0)
    refit = partial(pretrain, data, start_from=first, n_updates=2, learning_rate=1e-9, seed=0)
    second = refit("vae", objective_kwargs={"beta": 0}, model_kwargs={"encoder": "flat", "transition_arch": [128, 128]})
    assert second.trained_with.name == "vae" and second.summary["held_out_kl_loss"] == 0
    th.testing.assert_close(flatten_weights(second.encoder), flatten_weights(first.encoder))
    third = refit("predictive", objective_kwargs={"horizon": 2})
    assert (third.trained_with.options, first.trained_with.options) == ({"horizon": 2}, {})
    for name, array in first.trained_with.weights.items():
        np.testing.assert_allclose(third.trained_with.weights[name], array, atol=1e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model_kwargs": {"latent_dim": 3}}, "latent_dim=3"),
        ({"model_kwargs": {"center_images": False}}, "center_images=False"),
        ({"model_kwargs": {"encoder": "grid"}}, "encoder='grid'"),
        ({"model_kwargs": {"dynamics": "grid"}}, "dynamics='grid'"),
        ({"objective": "grid"}, "needs the grid encoder"),
        ({"objective_kwargs": {"inverse_arch": [3]}}, "stored networks"),
    ],
)
def test_start_from_rejects_incompatible_options(options, message, data):
    with pytest.raises(ValueError, match=message):
        pretrain(data, start_from=pretrain(data, "inverse", n_updates=1, seed=0), **options)


@pytest.mark.parametrize("held_out", [0, 0.001, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("n_envs, episode_length", [(1, 10**6), (2, 10**6), (3, 150), (2, 5)])
def test_split_holds_out_the_requested_fraction(held_out, n_envs, episode_length):
    data = collect_transitions(make_vec_env(partial(ClockEnv, lengths=(episode_length,)), n_envs), 600, seed=0)
    training, validation = data.split(held_out, np.random.default_rng(0))
    assert sorted([*training, *validation]) == list(range(600))
    assert len(validation) == pytest.approx(math.ceil(600 * held_out), rel=0.1)
    shared_episodes = set(data.episodes[training]) & set(data.episodes[validation])
    assert len(shared_episodes) <= (0 if episode_length == 5 and held_out >= 0.1 else 1)


def test_no_held_out_steps_give_only_training_losses(data, tmp_path):
    model = pretrain(data, held_out=0, n_updates=2, seed=0, logger=configure(str(tmp_path), ["csv"]))
    columns = set(pd.read_csv(tmp_path / "progress.csv"))
    assert "pretrain/hinge_loss" in columns and not any("held_out" in name for name in (*columns, *model.summary))


class StochasticEncoder(Encoder):
    """Draws from the global generator in its constructor and in each forward pass."""

    def __init__(self, observation_space):
        super().__init__()
        self.latent_shape = (4,)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.RReLU(), nn.Linear(8, 4))
        nn.init.orthogonal_(self.layers[0].weight)

    def forward(self, inputs):
        noise = th.randn_like(inputs) + th.rand(4) + th.randint(2, (4,)) + th.distributions.Gamma(1.0, 1.0).sample()
        return self.layers(inputs[:, th.randperm(4)] + 0.1 * noise)


@pytest.mark.parametrize(
    "objective, model_kwargs",
    [*((name, {}) for name in ("contrastive", "vae", "predictive", "inverse")), ("vae", {"encoder": StochasticEncoder})],
)
def test_a_seed_fixes_the_model_while_other_threads_draw(objective, model_kwargs, data):
    def fit_weights(seed):
        return flatten_weights(pretrain(data, objective, model_kwargs=model_kwargs, n_updates=6, seed=seed, device="cpu"))

    state, expected = th.get_rng_state(), fit_weights(42)
    assert th.equal(state, th.get_rng_state())
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(fit_weights, 42) for _ in range(2)]
        while wait(futures, timeout=0.001).not_done:
            th.rand(1)
    assert all(th.equal(future.result(), expected) for future in futures)
    assert not th.equal(fit_weights(43), expected)


def test_divergence_and_collapse_are_errors(data):
    with pytest.raises(PretrainingError, match="diverged"):
        pretrain(data, learning_rate=1e3, n_updates=100, seed=0)
    with pytest.raises(PretrainingError, match="collapsed"):
        pretrain(data, "vae", objective_kwargs={"beta": 1e6}, n_updates=400, seed=0)


def test_numbers_as_yaml_reads_them_give_the_same_model(data):
    expected = pretrain(data, n_updates=20, learning_rate=0.001, model_kwargs={"net_arch": (10,)}, seed=0)
    actual = pretrain(data, n_updates="2e1", learning_rate="1e-3", model_kwargs={"net_arch": ["1e1"]}, seed=0)
    assert th.equal(flatten_weights(expected), flatten_weights(actual))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"objective": "contrastiv"}, "Did you mean 'contrastive'"),
        ({"n_update": 5}, "Did you mean 'n_updates'"),
        ({"model_kwargs": {"latent_dims": 5}}, "Did you mean 'latent_dim'"),
        ({"model_kwargs": {"net_arch": 64}}, "'net_arch'"),
        ({"objective_kwargs": {"negatives": "actions"}}, "must be one of"),
        ({"objective_kwargs": {"negatives": "action"}}, "alternatives=True"),
        ({"model_kwargs": {"conv_arch": [8]}}, "'conv_arch' has no effect"),
        ({"n_updates": 2.5}, "whole number"),
        ({"held_out": 1}, "below 1"),
        ({"learning_rate": -1}, "above 0"),
        ({"objective": "grid"}, "needs one image"),
        ({"objective": "keypoints"}, "8-bit image"),
    ],
)
def test_bad_options_name_their_cause(options, message, data):
    with pytest.raises(ValueError, match=message):
        pretrain(data, **options)


class SpritesEnv(gym.Env):
    """A bright dot that drifts, a dim bar that the agent moves, and a score that changes once an episode."""

    observation_space, action_space = create_image_space(2, 32, 32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dot, self.bar, self.score = self.np_random.integers(8, 28, 2), 16, self.np_random.integers(28)
        self.frames, self.steps = np.zeros((2, 32, 32), dtype=np.uint8), 0
        self.step(0)
        return self.step(1)[0], {}

    def step(self, action):
        self.steps += 1
        self.dot = (self.dot + np.array([1, 2]) - 8) % np.array([21, 17]) + 8
        self.bar = np.clip(self.bar + 4 * action - 2, 8, 26)
        frame = np.full((32, 32), 60, dtype=np.uint8)
        frame[self.dot[0] : self.dot[0] + 2, self.dot[1] : self.dot[1] + 2] = 250
        frame[self.bar : self.bar + 5, 28:30] = 140
        frame[:3, self.score : self.score + 3] = 200
        self.frames = np.stack([self.frames[1], frame])
        return self.frames, 0.0, False, self.steps == 60, {}


@pytest.mark.parametrize("objective, n_updates", [("contrastive", 150), ("vae", 600)])
def test_flat_encoder_learns_from_pongs_low_contrast_sprites(objective, n_updates):
    venv = native_vec_env(make_vec_env("ale_py:PongNoFrameskip-v4", 2))
    model = pretrain(collect_transitions(venv, 1500, seed=0), objective, n_updates=n_updates, seed=0)
    # By chance it would be 0.02
    assert compute_ranking_metrics(model, collect_transitions(venv, 300, seed=1), 1)["mrr at 1"] > 0.15


def test_one_loss_outlier_at_the_end_is_not_divergence(data):
    class OutlierObjective(Contrastive):
        updates = itertools.count(1)

        def compute_loss(self, model, batch, stage):
            spike = batch.rewards.new_tensor(1e6 * (next(self.updates) == 50))
            return Loss.from_terms({"base": super().compute_loss(model, batch, stage).total, "spike": spike})

    assert pretrain(data, OutlierObjective, n_updates=50, seed=0).summary["held_out_spike_loss"] == 0


@pytest.mark.parametrize("seed", range(2))
def test_keypoints_find_each_sprite_and_ignore_the_score(seed):
    env = SpritesEnv()
    model = pretrain(collect_transitions(env, 2000, seed=seed), "keypoints", n_updates=500, seed=seed)
    for episode in range(10):
        observation, _ = env.reset(seed=100 + episode)
        presence, coordinates = model.encoder.network.keypoints(th.as_tensor(observation[None], device=model.device) / 255)
        detected = sorted(coordinates[0, -1][presence[0, -1, :, 0] > 0].tolist(), key=lambda point: point[1])
        np.testing.assert_allclose(detected, [env.dot + 0.5, (env.bar + 2, 28.5)], atol=0.05)


def test_keypoints_reject_a_moving_background():
    with pytest.raises(ValueError, match="still background"):
        pretrain(collect_transitions(create_noise_venv(create_image_space(1, 16, 16), spaces.Discrete(2)), 50), "keypoints")
