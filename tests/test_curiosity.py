"""The curiosity module and its bonuses, without an agent."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, flatten_weights
from stable_baselines3 import PPO
from torch import nn

from sb3_lwm import CuriosityCallback, WorldModel, collect_transitions
from sb3_lwm.common.actions import encode_actions
from sb3_lwm.curiosity import BONUSES, Bonus, Curiosity, create_batch
from sb3_lwm.curiosity.noise_filter import NoiseFilter
from sb3_lwm.curiosity.normalization import RunningRms
from sb3_lwm.envs import MiniGridSymbols, NoisyTV

ACTIONS = spaces.Discrete(2)
N_CELLS = 12


def create_module(space, bonus="icm", **kwargs):
    th.manual_seed(0)
    curiosity = Curiosity(WorldModel(space, ACTIONS, latent_dim=8, net_arch=[64]), bonus, **kwargs)
    curiosity.reset_episodic_state(1)
    return curiosity


def sample_corridor_steps(rng, cells, n_noisy=0, size=128):
    """Steps left or right from ``cells``. An observation is a one-hot, followed by noise that no action affects."""
    starts, actions = rng.choice(cells, size), rng.integers(2, size=size)
    observations = [
        np.hstack([np.eye(N_CELLS)[positions], rng.uniform(-1, 1, (size, n_noisy))]).astype(np.float32)
        for positions in (starts, starts + 2 * actions - 1)
    ]
    return create_batch(observations[0], actions, observations[1])


def create_steps(states, dones):
    """One env's consecutive steps, as (from, to) pairs."""
    sources, targets = np.array(states).swapaxes(0, 1)
    return create_batch(sources, np.zeros(len(dones), dtype=int), targets, np.array(dones, dtype=bool)[:, None])


@pytest.mark.parametrize("bonus", ["icm", "rnd", "disagreement"])
def test_bonus_decays_on_visited_transitions_and_stays_high_on_novel_ones(bonus):
    rng, curiosity = np.random.default_rng(0), create_module(spaces.Box(0, 1, (N_CELLS,)), bonus)
    mean_bonuses = [curiosity(sample_corridor_steps(rng, [1, 2, 3, 4])).mean() for _ in range(400)]
    visited_bonus, novel_bonus = (
        curiosity(sample_corridor_steps(rng, cells), learn=False).mean() for cells in ([1, 2, 3, 4], [7, 8, 9, 10])
    )
    assert visited_bonus < 0.05 * mean_bonuses[0]
    assert novel_bonus > 0.2 * mean_bonuses[0] and novel_bonus > 20 * visited_bonus


def test_icm_decays_on_noise_unlike_the_prediction_error_on_observations():
    rng, curiosity = np.random.default_rng(0), create_module(spaces.Box(-1, 1, (N_CELLS + 4,)))
    raw_model = nn.Sequential(nn.Linear(N_CELLS + 5, 64), nn.ReLU(), nn.Linear(64, N_CELLS + 4))
    optimizer, bonuses, raw_errors = th.optim.Adam(raw_model.parameters(), 3e-3), [], []
    for _ in range(1500):
        batch = sample_corridor_steps(rng, range(1, N_CELLS - 1), n_noisy=4)
        curiosity(batch)
        bonuses.append(curiosity.metrics["raw_icm"])
        observations, next_observations = batch.all_observations.chunk(2)
        error = (raw_model(th.column_stack([observations, batch.actions[0]])) - next_observations).square().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        raw_errors.append(error.item())
    icm_ratio, raw_ratio = (np.mean(errors[-50:]) / max(errors) for errors in (bonuses, raw_errors))
    assert icm_ratio < 0.15 and raw_ratio > 0.45


@pytest.mark.parametrize(
    "bonus, raw",
    [("first_visit", [1, 0, 0, 1, 1, 1]), ("count", np.array([1, 2, 2, 1, 1, 1]) ** -0.5)],
    ids=["first", "count"],
)
def test_visit_counts_include_the_initial_state_and_reset_with_the_episode(bonus, raw):
    batch = create_steps([(0, 1), (1, 0), (0, 1), (1, 2), (0, 1), (1, 2)], [0, 0, 0, 1, 0, 0])
    np.testing.assert_allclose(
        create_module(spaces.Discrete(3), bonus)(batch)[0], raw / np.sqrt(np.mean(np.square(raw))), 1e-5
    )


def test_new_values_bonus_is_weighted_by_frequency_and_zero_for_new_combinations():
    states = [([0, 0], [1, 0]), ([1, 0], [0, 1]), ([0, 1], [1, 1]), ([0, 0], [1, 0]), ([1, 0], [0, 0])]
    bonuses = create_module(spaces.MultiBinary(2), "new_values")(create_steps(states, [0, 0, 1, 0, 0]))[0]
    # The first bit is set in both episodes, and the second in one of the two
    np.testing.assert_allclose(bonuses / bonuses[0], [1, 2**0.25, 0, 1, 0], rtol=1e-5)


@pytest.mark.parametrize("bonus", ["first_visit", "new_values"])
def test_nonzero_bonuses_do_not_depend_on_batch_boundaries(bonus):
    rng = np.random.default_rng(0)
    path, dones = rng.integers(6, size=61), rng.random(60) < 0.1
    steps = np.column_stack([path[:-1], path[1:]])
    unsplit, chunked = (create_module(spaces.Discrete(6), bonus) for _ in range(2))
    chunk_bonuses = [chunked(create_steps(steps[rows], dones[rows]))[0] for rows in np.split(np.arange(60), [1, 7, 30])]
    np.testing.assert_array_equal(np.concatenate(chunk_bonuses) > 0, unsplit(create_steps(steps, dones))[0] > 0)
    assert all(th.equal(*pair) for pair in zip(unsplit.bonuses.buffers(), chunked.bonuses.buffers(), strict=True))


def test_new_values_bonus_decays_on_noise():
    noise = np.random.default_rng(0).integers(2, size=(101, 32))
    batch = create_batch(noise[:-1], np.zeros(100, dtype=int), noise[1:], np.zeros((100, 1), dtype=bool))
    new_values, first_visit = (
        create_module(spaces.MultiBinary(32), bonus)(batch)[0] for bonus in ("new_values", "first_visit")
    )
    assert new_values[0] > 0 and not new_values[15:].any() and first_visit.all()


def test_e3b_matches_the_inverse_of_the_episodes_covariance():
    curiosity = create_module(spaces.Discrete(4), "e3b", bonus_kwargs={"ridge": 0.1})
    batch = create_steps([(0, 1), (1, 2), (2, 1), (1, 3), (0, 1)], [0, 0, 0, 1, 0])
    latents = nn.functional.normalize(curiosity.model.encode(np.array([1, 2, 1, 3, 1]))).detach().numpy()
    prefixes = [latents[:step] for step in (0, 1, 2, 3, 0)]
    raw = np.array(
        [z @ np.linalg.solve(prefix.T @ prefix + 0.1 * np.eye(8), z) for z, prefix in zip(latents, prefixes, strict=True)]
    )
    np.testing.assert_allclose(curiosity(batch, learn=False)[0], raw / np.sqrt(np.mean(raw**2)), rtol=1e-3)


def test_ride_is_the_latent_distance_over_the_square_root_of_the_visit_count():
    curiosity = create_module(spaces.Discrete(3), "ride")
    bonuses = curiosity(create_steps([(0, 1), (1, 0), (0, 0)], [0, 0, 0]), learn=False)[0]
    np.testing.assert_allclose(bonuses / bonuses[0], [1, 0.5**0.5, 0], atol=1e-5)


@pytest.mark.parametrize("bonus", BONUSES)
def test_a_constant_observation_gives_a_finite_bonus(bonus):
    curiosity, observations = create_module(spaces.Box(-1, 1, (2,)), bonus), np.zeros((8, 2), dtype=np.float32)
    for _ in range(5):
        bonuses = curiosity(create_batch(observations, np.arange(8) % 2, observations, np.zeros((8, 1), dtype=bool)))
        assert np.isfinite(bonuses).all() and (bonuses >= 0).all()


def test_non_finite_batch_gives_zero_bonus_and_no_update():
    rng, curiosity = np.random.default_rng(0), create_module(spaces.Box(0, 1, (N_CELLS,)))
    curiosity(sample_corridor_steps(rng, [1, 2]))
    before, invalid_batch = flatten_weights(curiosity), sample_corridor_steps(rng, [1, 2])
    invalid_batch.all_observations[3, 0] = np.nan
    with pytest.warns(UserWarning, match="not finite"):
        assert not curiosity(invalid_batch).any()
    assert th.equal(flatten_weights(curiosity), before)


@pytest.mark.parametrize("bonus", ["icm", "rnd", "disagreement"])
@pytest.mark.parametrize("outlier, batch_index", [(1e4, 0), (-50, 12), (1e30, 12)])
def test_one_outlier_observation_preserves_later_bonuses(bonus, outlier, batch_index):
    def compute_late_bonus(has_outlier):
        rng, curiosity, bonuses = np.random.default_rng(0), create_module(spaces.Box(-np.inf, np.inf, (3,)), bonus), []
        for index in range(30):
            observations, actions = rng.normal(size=(256, 3)).astype(np.float32), rng.integers(2, size=256)
            next_observations = observations + actions[:, None].astype(np.float32)
            if has_outlier and index == batch_index:
                next_observations[0] = observations[1] = outlier
            bonuses.append(curiosity(create_batch(observations, actions, next_observations)).mean())
        return np.mean(bonuses[-5:])

    assert 0.5 < compute_late_bonus(True) / compute_late_bonus(False) < 2


@pytest.mark.parametrize("batch_index", [0, 5])
def test_one_outlier_bonus_has_little_effect_on_the_rms(batch_index):
    scale = RunningRms()
    for index, values in enumerate(np.ones((20, 500), dtype=np.float32)):
        values[0] = 1e12 if index == batch_index else 1
        scaled = scale(values, update=True)
    np.testing.assert_allclose(scaled, 1, atol=0.03)


def test_a_sparse_bonus_is_divided_by_its_exact_rms():
    scale, values = RunningRms(), np.eye(1, 10_000)[0]
    assert [scale(values, update=True)[0] for _ in range(3)] == pytest.approx([100] * 3)


def test_the_input_range_includes_rare_values_and_excludes_outliers():
    def scale_observation(*observation):
        return curiosity.model.encoder.scale(th.tensor([observation]))[0].tolist()

    def update_range(*observation):
        curiosity.update_input_scaling(np.array([[0, -1], [0, 1], observation], dtype=np.float32))

    curiosity = create_module(spaces.Box(-np.inf, np.inf, (2,)))
    for observation in [(0, 0)] * 10 + [(7, 2), (0, 100)]:
        update_range(*observation)
    assert scale_observation(7.0, 2.0) == [1, 1]
    for _ in range(8):
        update_range(0, 100)
    assert scale_observation(7.0, 100.0) == [1, 1]


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_wide_feature_with_a_large_offset_is_resolved_also_after_pickling(dtype):
    observations = (10**12 + np.arange(5)[:, None]).astype(dtype)
    curiosity = create_module(spaces.Box(0, 10**13, (1,), dtype))
    curiosity.update_input_scaling(observations[:3])
    curiosity = pickle.loads(pickle.dumps(curiosity))
    curiosity.update_input_scaling(observations)
    assert curiosity.model.encoder.scale(th.as_tensor(observations)).ravel().tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_one_outlier_observation_preserves_the_bonus_of_a_pretrained_model(cartpole_model):
    data = collect_transitions(gym.make("CartPole-v1"), 256, seed=0)
    late_bonuses = []
    for has_outlier in (False, True):
        th.manual_seed(0)
        curiosity = Curiosity(cartpole_model)
        for index in range(40):
            batch = create_batch(data.observations(data.sources), data.actions, data.observations(data.targets))
            if has_outlier and index == 10:
                batch.all_observations[0] = 1e4
            bonuses = curiosity(batch)
        late_bonuses.append(bonuses.mean())
    assert 0.5 < late_bonuses[1] / late_bonuses[0] < 2


def test_new_values_has_eight_levels_for_pixels():
    frames = np.arange(256, dtype=np.uint8).repeat(4).reshape(256, 2, 2)
    batch = create_batch(frames[:-1], np.zeros(255, dtype=int), frames[1:], np.zeros((255, 1), dtype=bool))
    bonuses = create_module(spaces.Box(0, 255, (2, 2), np.uint8), "new_values")(batch)[0]
    np.testing.assert_array_equal(np.flatnonzero(bonuses) + 1, np.arange(32, 256, 32))


def test_center_images_subtracts_the_background():
    frames = np.full((8, 1, 42, 42), 87, dtype=np.uint8)
    frames[np.arange(8), 0, 3, np.arange(8)] = 236
    space = spaces.Box(0, 255, frames.shape[1:], np.uint8)
    curiosity = Curiosity(WorldModel(space, ACTIONS, center_images=True, latent_dim=4, net_arch=[]))
    for images in (frames[:4], frames[4:]):
        curiosity(create_batch(images[:2], np.zeros(2, dtype=int), images[2:]))
    expected = (frames - frames.mean(axis=0)) / 255 / 0.04
    np.testing.assert_allclose(curiosity.model.encoder.scale(th.as_tensor(frames)), expected, atol=1e-4)


def test_images_are_not_centered_by_default():
    agent = PPO("MlpPolicy", NoiseEnv(spaces.Box(0, 255, (1, 42, 42), np.uint8), ACTIONS), n_steps=8, batch_size=8)
    assert agent.learn(0, CuriosityCallback("count")).curiosity.model.options["center_images"] is False


def test_an_endless_episode_keeps_a_bounded_table_of_its_recent_states():
    curiosity, new_count = (
        create_module(spaces.Box(0, 2**30, (1,), np.int64), "first_visit", bonus_kwargs={"max_states": 4096}),
        6144,
    )
    # State 0 recurs after every 1,000 new ones
    path = np.arange(new_count)[:, None] * (np.arange(new_count)[:, None] % 1000 > 0)
    dones = np.zeros((new_count - 1, 1), dtype=bool)
    bonuses = curiosity(create_batch(path[:-1], np.zeros(new_count - 1, dtype=int), path[1:], dones))[0]
    np.testing.assert_array_equal(bonuses > 0, path[1:, 0] > 0)
    assert len(curiosity.bonuses[0]._visits[0]) < 4096


def test_unpickled_module_trains_like_the_original():
    rng, curiosity = np.random.default_rng(0), create_module(spaces.Box(0, 1, (N_CELLS,)), ["icm", "rnd"])
    for _ in range(3):
        curiosity(sample_corridor_steps(rng, [1, 2]))
    copy = pickle.loads(pickle.dumps(curiosity))
    for _ in range(3):
        batch = sample_corridor_steps(rng, [2, 3])
        np.testing.assert_array_equal(copy(batch), curiosity(batch))


@pytest.mark.parametrize("mode", ["always", "remote"])
def test_noise_filter_detects_exactly_the_noisy_tv_features(mode):
    env = NoisyTV(MiniGridSymbols(gym.make("minigrid:MiniGrid-DoorKey-8x8-v0")), mode)
    data = collect_transitions(env, 8000, seed=0)
    observations, next_observations = (th.as_tensor(data.observations(rows)) for rows in (data.sources, data.targets))
    noise_filter = NoiseFilter(env.observation_space.shape[0], env.action_space.n)
    is_noise = noise_filter(observations, encode_actions(th.tensor(data.actions), env.action_space), next_observations)
    assert is_noise[-32:].all() and not is_noise[:-32].any()


def test_rnd_rejects_an_encoder_without_parameters():
    with pytest.raises(ValueError, match=r"'rnd'.*has no parameters"):
        Curiosity(WorldModel(spaces.Box(0, 1, (2,)), ACTIONS, encoder="identity"), "rnd")


def test_bonus_that_overrides_only_forward_names_the_missing_hook():
    class ForwardBonus(Bonus):
        def forward(self, batch):
            return th.ones(len(batch)), {}

    with pytest.raises(NotImplementedError, match="ForwardBonus must override compute_bonus"):
        create_module(spaces.Discrete(2), ForwardBonus)(create_steps([(0, 1)], [0]))


def test_bonuses_with_equal_loss_names_are_all_trained():
    class SecondRND(BONUSES["rnd"]):
        pass

    curiosity = create_module(spaces.Box(0, 1, (N_CELLS,)), ["rnd", SecondRND])
    initial_weights = [flatten_weights(bonus) for bonus in curiosity.bonuses]
    curiosity(sample_corridor_steps(np.random.default_rng(0), [1, 2]))
    assert not any(map(th.equal, initial_weights, map(flatten_weights, curiosity.bonuses), strict=True))
