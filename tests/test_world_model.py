import copy
import tracemalloc
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ACTION_SPACES, OBSERVATION_SPACES, create_image_space, create_noise_venv, flatten_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_lwm import Transitions, WorldModel, collect_transitions, pretrain
from sb3_lwm.data.observations import Column
from sb3_lwm.models import Encoder
from sb3_lwm.models.convolutions import ConvStack
from sb3_lwm.models.flat import Decoder
from sb3_lwm.objectives import VAE

if TYPE_CHECKING:
    from gymnasium import Space

CASES = [(name, "discrete") for name in OBSERVATION_SPACES] + [("vector", name) for name in list(ACTION_SPACES)[1:]]


@pytest.mark.parametrize("objective", ["contrastive", "vae", "predictive", "inverse"])
@pytest.mark.parametrize("observations, actions", CASES)
def test_every_space_trains_and_round_trips(observations, actions, objective, tmp_path, monkeypatch):
    venv = create_noise_venv(OBSERVATION_SPACES[observations], ACTION_SPACES[actions])
    data = collect_transitions(venv, 40, seed=0)
    # Noise gives a VAE nothing to encode, which counts as a collapse
    monkeypatch.setattr(VAE, "min_latent_std", 0)
    model = pretrain(data, objective, n_updates=4, batch_size=8, seed=0)
    model.save(tmp_path / "model.lwm")
    loaded = WorldModel.load(tmp_path / "model.lwm", model.device)
    assert (loaded.observation_space, loaded.action_space) == (model.observation_space, model.action_space)
    batch = venv.reset()
    latents = model.encode(batch)
    assert latents.shape == (2, *model.latent_shape) and th.equal(latents, loaded.encode(batch))
    for method, shape in (("next", latents.shape), ("reward", (2,)), ("termination", (2,))):
        expected, actual = (getattr(candidate, method)(latents, data.actions[:2]) for candidate in (model, loaded))
        assert expected.shape == shape and th.equal(expected, actual)


SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)
FINITE_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(2, 6), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(2, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
LEAF_SPACES = st.one_of(
    FINITE_SPACES,
    SHAPES.map(lambda shape: create_image_space(*shape)),
    st.builds(spaces.Box, st.sampled_from([-np.inf, -3]), st.just(5), SHAPES, st.sampled_from([np.float32, np.float64])),
    st.builds(spaces.Box, st.just(-3), st.just(5), SHAPES, st.just(np.int64)),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    LEAF_SPACES
    | st.dictionaries(st.text("aé/. ", min_size=1, max_size=3), LEAF_SPACES, min_size=1, max_size=3).map(spaces.Dict),
    FINITE_SPACES | st.builds(spaces.Box, st.just(-1), st.just(2), SHAPES),
)
def test_arbitrary_spaces_round_trip_through_transitions_and_model(tmp_path_factory, observation_space, action_space):
    directory, venv = tmp_path_factory.mktemp("stored"), create_noise_venv(observation_space, action_space)
    collect_transitions(venv, 20, seed=0).save(directory / "data.lwm")
    data = Transitions.load(directory / "data.lwm")
    model = pretrain(data, n_updates=2, batch_size=4, seed=0)
    model.save(directory / "model.lwm")
    loaded = WorldModel.load(directory / "model.lwm", model.device)
    loaded.check_spaces(observation_space, action_space)
    venv.seed(0)
    first_steps = np.array([0, len(data) // 2])
    expected = model.next(model.encode(venv.reset()), data.actions[first_steps])
    th.testing.assert_close(
        loaded.next(loaded.encode(data.observations(data.sources[first_steps])), data.actions[first_steps]), expected
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 260), st.integers(1, 260), st.lists(st.integers(1, 4), max_size=5))
def test_images_of_any_size_are_encoded_and_decoded(height, width, conv_arch):
    model = WorldModel(
        create_image_space(1, height, width), spaces.Discrete(2), conv_arch=conv_arch, net_arch=[4], latent_dim=3
    )
    latents = model.encode(np.zeros((2, 1, height, width), dtype=np.uint8))
    assert Decoder(model.observation_space, model.encoder.network)(latents).shape == (2, 1, height, width)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(8, 130), st.integers(8, 130))
def test_upsampling_equals_transposed_convolution(height, width):
    planes = th.randn(2, ConvStack((2, height, width), [3, 4]).output_size, generator=th.Generator().manual_seed(0))
    for layer in ConvStack((2, height, width), [3, 4]).create_mirror():
        if isinstance(layer, nn.ConvTranspose2d):
            th.testing.assert_close(layer(planes), nn.ConvTranspose2d.forward(layer, planes))
        planes = layer(planes)


def test_either_channel_order_gives_the_same_latents():
    model = WorldModel(create_image_space(9, 11, 3), spaces.Discrete(2))
    images = np.random.default_rng(0).integers(256, size=(2, 9, 11, 3), dtype=np.uint8)
    assert th.equal(model.encode(images), model.encode(images.transpose(0, 3, 1, 2)))


def test_architecture_options_set_the_layer_widths():
    options = dict(
        latent_dim=16, conv_arch=[8, 16, 16], net_arch=[256, 128], transition_arch=[16, 32, 32], reward_arch=[16, 32]
    )
    model = WorldModel(create_image_space(3, 16, 16), spaces.Discrete(8), **options)

    def get_widths(module):
        return [len(layer.weight) for layer in module.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]

    assert get_widths(model.encoder) == [8, 16, 16, 256, 128, 16]
    assert (get_widths(model.dynamics.translation), get_widths(model.dynamics.reward)) == ([16, 32, 32, 16], [16, 32, 1])


class MultiplyingEncoder(Encoder):
    """One of its annotations has no value at run time."""

    def __init__(self, observation_space: Space, factor: float = 1.0):
        super().__init__()
        self.latent_shape, self.factor = observation_space.shape, factor

    def forward(self, inputs):
        return self.factor * inputs


def test_custom_encoder_is_saved_with_its_options(tmp_path):
    WorldModel(spaces.Box(-1, 1, (2,)), spaces.Discrete(2), MultiplyingEncoder, factor="3e0").save(tmp_path / "model.lwm")
    assert WorldModel.load(tmp_path / "model.lwm").encode(np.ones((1, 2))).tolist() == [[3, 3]]


@pytest.mark.parametrize("trainable", [True, False])
def test_deepcopy_keeps_mode_requires_grad_and_attributes(trainable):
    model = WorldModel(spaces.Box(-1, 1, (2,)), spaces.Discrete(2)).train(trainable)
    model.dynamics.requires_grad_(trainable)
    model.note = ["a user's attribute"]
    clone, dynamics = copy.deepcopy((model, model.dynamics))
    assert clone.training == trainable and clone.dynamics is dynamics and clone.note == model.note
    assert th.equal(flatten_weights(clone), flatten_weights(model))
    for copied, original in zip(clone.parameters(), model.parameters(), strict=True):
        assert copied.requires_grad == original.requires_grad and copied.data_ptr() != original.data_ptr()


def test_data_under_other_normalization_is_refused():
    raw, first, second = (
        collect_transitions(wrap(make_vec_env("CartPole-v1")), 100, seed=seed)
        for wrap, seed in ((lambda venv: venv, 0), (VecNormalize, 0), (VecNormalize, 1))
    )
    model = pretrain(first, n_updates=2, seed=0)
    model.check_data(first)
    for check in (model.check_data, partial(pretrain, start_from=model)):
        for data in (raw, second):
            with pytest.raises(ValueError, match="VecNormalize"):
                check(data)


@pytest.mark.parametrize("observations", [np.zeros(4), np.zeros((2, 5)), {"speed": np.zeros((2, 4))}])
def test_mismatched_observations_are_refused(observations, cartpole_model):
    with pytest.raises(ValueError, match="This world model reads"):
        cartpole_model.encode(observations)


@pytest.mark.parametrize("shape", [(100,), (1, 10, 10)])
def test_fitting_the_input_scaling_does_not_copy_the_data(shape):
    values = np.random.default_rng(0).normal(3, 2, (50_000, *shape)).astype(np.float32)
    (scaling,) = WorldModel(spaces.Box(-np.inf, np.inf, shape), spaces.Discrete(2)).encoder.scalings
    tracemalloc.start()
    scaling.fit(Column(values))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_allclose(scaling.std, 2, rtol=0.02)
