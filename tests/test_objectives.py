"""Each loss against a value computed analytically, on networks with fixed weights."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ClockEnv, NoiseEnv, create_image_space

from sb3_lwm import WorldModel, collect_transitions, pretrain
from sb3_lwm.data import Batch
from sb3_lwm.objectives import VAE, Contrastive, Grid, Inverse, Keypoints, Predictive

LOG2 = math.log(2)


def zero_parameters(module):
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


@pytest.fixture
def model():
    """E(s) = s, T(z, a) = z + 1, R = 0 and D = 1/2."""
    model = zero_parameters(
        WorldModel(spaces.Box(-9, 9, (1,)), spaces.Discrete(2), latent_dim=1, net_arch=[], transition_arch=[])
    )
    model.encoder.network.head[0].weight.data.fill_(1)
    model.dynamics.translation[0].bias.data.fill_(1)
    return model


def create_batch(observations=(0.0, 2, 1, 5), shape=(1, 2), **fields):
    """By default 0 -> 1 with reward 1, and 2 -> 5 with reward 0."""
    fields |= dict(rewards=np.float32([1, 0]), terminated=np.array([False, True]))
    fields = {name: np.reshape(values, shape) for name, values in fields.items()}
    return Batch.from_arrays(np.float32(observations)[:, None], np.arange(2).reshape(shape), **fields)


def get_terms(loss, tolerance=1e-4):
    terms = {name.removesuffix("_loss"): term.item() for name, term in loss.metrics.items()}
    assert loss.total.item() == pytest.approx(sum(terms.values()))
    return pytest.approx(terms, abs=tolerance)


OUTCOME = {"reward": 0.5, "termination": LOG2}


def test_hinge_loss(model):
    # Predictions 1 and 3: off by 0 and 2, and 0.5 and 2 from the negatives
    loss = Contrastive(model).compute_loss(model, replace(create_batch(), negatives=th.tensor([[1.5], [1.0]])), "joint")
    assert get_terms(loss) == {"transition": (0 + 4) / 2, "hinge": (0.75 + 0) / 2, "centering": 0.01 * 1**2, **OUTCOME}


def test_infonce_loss(model):
    # Squared distances to the (positive, negative) target: (0, 16) and (4, 4), halved by the temperature
    loss = Contrastive(model, loss="infonce", temperature=2.0).compute_loss(model, create_batch(), "joint")
    assert get_terms(loss) == {"infonce": (math.log(1 + math.exp(-8)) + LOG2) / 2, "centering": 0.01 * 1**2, **OUTCOME}


def test_vae_loss(model):
    # The decoder outputs 0, and the posterior's variance is 1
    elbo = {"reconstruction": (0 + 4) / 2 / (2 * 0.5**2), "kl": 3 * (0 + 4) / 2 / 2}
    objective = zero_parameters(VAE(model, beta=3.0, observation_std=0.5))
    assert get_terms(objective.compute_loss(model, create_batch(), "encoder")) == elbo
    assert get_terms(objective.compute_loss(model, create_batch(), "dynamics")) == {"transition": 2, **OUTCOME}
    assert get_terms(objective.compute_loss(model, create_batch(), "joint")) == {**elbo, "transition": 2, **OUTCOME}


def test_vae_likelihood_of_unscaled_floats_is_gaussian():
    model = WorldModel(spaces.Box(-9, 9, (1,)), spaces.Discrete(2), "identity")
    loss = zero_parameters(VAE(model, observation_std=0.5)).compute_loss(model, create_batch(), "encoder")
    assert loss.metrics["reconstruction_loss"] == (0 + 4) / 2 / (2 * 0.5**2)


@pytest.mark.parametrize("stage, trains_encoder", [("dynamics", False), ("joint", True)])
def test_staged_vae_fits_dynamics_on_fixed_latents(model, stage, trains_encoder):
    VAE(model).compute_loss(model, create_batch(), stage).metrics["transition_loss"].backward()
    assert (model.encoder.network.head[0].weight.grad is not None) == trains_encoder


@pytest.mark.parametrize("mask, prediction, transition, reward", [([True, True], 13, 4.5, 0.5), ([True, False], 1, 0, 1)])
def test_predictive_loss(model, mask, prediction, transition, reward):
    # One sequence, rolled out from 0 to 1 and 2 where the targets are 1 and 5; the decoder outputs 0
    loss = zero_parameters(Predictive(model, horizon=2)).compute_loss(
        model, create_batch([0, 1, 5], (2, 1), mask=mask), "joint"
    )
    assert get_terms(loss) == {
        "reconstruction": 0,
        "prediction": prediction,
        "transition": transition,
        "reward": reward,
        "termination": LOG2,
    }


@pytest.mark.parametrize("weight, inverse, forward", [(0.0, LOG2, 2), (0.2, 0.8 * LOG2, 0.4)])
def test_inverse_loss_and_the_gradient_of_the_forward_loss(model, weight, inverse, forward):
    loss = zero_parameters(Inverse(model, forward_weight=weight)).compute_loss(model, create_batch(), "joint")
    assert get_terms(loss) == {"inverse": inverse, "forward": forward, **OUTCOME}
    loss.metrics["forward_loss"].backward()
    assert model.dynamics.translation[0].bias.grad.any()
    assert any(parameter.grad is not None for parameter in model.encoder.parameters()) == (weight > 0)


def test_grid_loss():
    model = zero_parameters(WorldModel(create_image_space(1, 2, 2), spaces.Discrete(2), "grid", latent_dim=3))
    images = np.uint8([[[[0, 255], [0, 0]]]] * 2)
    batch = Batch.from_arrays(images, np.array([[0]]), rewards=np.float32([[1]]), terminated=np.array([[True]]))
    # Twelve bits, each with a flip probability of 1/2
    assert get_terms(Grid(model).compute_loss(model, batch, "joint")) == {
        "transition": 12 * LOG2,
        "reward": 1,
        "termination": LOG2,
    }


def test_keypoints_loss():
    model = zero_parameters(WorldModel(create_image_space(1, 8, 8), spaces.Discrete(2), "keypoints", n_keypoints=2))
    images = np.zeros((2, 1, 8, 8), dtype=np.uint8)
    images[0, 0, 3, [1, 5]] = 255
    loss = Keypoints(model).compute_loss(model, Batch.from_arrays(images, np.array([[0]])), "merge")
    # Both pixels are assigned to both keypoints equally, and lie 2 from the centroid along one axis
    assert get_terms(loss, 1e-3) == {"reconstruction": math.log(5) / 2 - LOG2 / 2, "usage": LOG2}


def test_episode_negatives_come_from_the_same_episode_and_are_never_the_positive():
    data = collect_transitions(ClockEnv(lengths=[1, 4]), 200)
    model = WorldModel(data.observation_space, data.action_space)
    batch = Contrastive(model).create_batch(data, np.arange(200), np.random.default_rng(0), th.device("cpu"))
    assert (batch.negatives[:, 1] == batch.observations[0, :, 1]).all()
    assert (batch.negatives[:, 2] != batch.next_observations[0, :, 2]).all()
    assert set(batch.negatives[:, 2].tolist()) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    "objective, options, name",
    [
        ("contrastive", {"temperature": 2.0}, "temperature"),
        ("contrastive", {"loss": "infonce", "margin": 2.0}, "margin"),
        ("contrastive", {"loss": "infonce", "negatives": "action"}, "negatives"),
        ("vae", {"observation_std": 1.0}, "observation_std"),
        ("inverse", {"forward_weight": 1.0, "inverse_arch": [128]}, "inverse_arch"),
    ],
)
def test_option_without_effect_is_rejected_unless_it_is_stored_in_the_model(objective, options, name, tmp_path):
    data = collect_transitions(NoiseEnv(spaces.MultiBinary(5), spaces.Discrete(2)), 30, seed=0)
    with pytest.raises(ValueError, match=f"'{name}' has no effect"):
        pretrain(data, objective, objective_kwargs=options)
    effective = {key: value for key, value in options.items() if key != name}
    model = pretrain(data, objective, objective_kwargs=effective, n_updates=20, seed=0)
    model.trained_with = model.trained_with._replace(options=options)
    model.save(tmp_path / "model.lwm")
    assert pretrain(data, start_from=WorldModel.load(tmp_path / "model.lwm"), n_updates=2).trained_with.options == options
