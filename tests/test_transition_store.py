"""A store gives the same sequences while it grows, after a join, and after a round trip through its file."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ClockEnv, create_image_space
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_lwm import pretrain
from sb3_lwm.data import Batch, Step, TransitionStore
from sb3_lwm.training.evaluation import compute_ranking_metrics

EPISODE_LENGTHS = (1, 5, 3)


def create_store():
    return TransitionStore(ClockEnv.observation_space, ClockEnv.action_space)


def iterate_appends(store, n_envs, n_rounds):
    venv = DummyVecEnv([lambda env_id=env_id: ClockEnv(env_id, np.roll(EPISODE_LENGTHS, env_id)) for env_id in range(n_envs)])
    store.start(venv.reset())
    for index in range(n_rounds):
        actions = (np.arange(n_envs) + index) % 2
        store.append(Step(actions, *venv.step(actions)))
        yield


def fill_store(store, n_envs, n_rounds):
    list(iterate_appends(store, n_envs, n_rounds))
    return store


def assert_sequences_follow_episodes(store):
    batch = store.get_batch(np.arange(len(store)), 4)
    assert batch.observations.shape == (4, len(store), 3) and batch.mask[0].all()
    assert ((batch.next_observations - batch.observations)[batch.mask] == th.tensor([0, 0, 1])).all()
    assert th.equal(batch.is_first, (batch.observations[..., 2] == 0) & batch.mask)
    assert th.equal(batch.rewards, batch.actions.float())
    assert not (batch.mask[1:] & (batch.terminated | batch.truncated)[:-1]).any()
    np.testing.assert_array_equal(store.timesteps, batch.observations[0, :, 2])
    remaining = np.bincount(store.episodes)[store.episodes] - store.timesteps
    np.testing.assert_array_equal(batch.mask.sum(dim=0), np.minimum(remaining, 4))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_sampling_between_appends_keeps_indices_and_views_valid(n_envs):
    store, history = create_store(), []
    for _ in iterate_appends(store, n_envs, 20):
        assert_sequences_follow_episodes(store)
        history.append((store.sources, store.observations(store.sources)))
    for sources, observations in history:
        np.testing.assert_array_equal(store.sources[: len(sources)], sources)
        np.testing.assert_array_equal(store.observations(sources), observations)
    assert store.sample(7, 2, np.random.default_rng(0)).actions.shape == (2, 7)


@pytest.mark.parametrize("n_rounds", [0, 7])
@pytest.mark.parametrize(
    "transform",
    [lambda store: store, lambda store: pickle.loads(pickle.dumps(store)), lambda store: store + store],
    ids=["restart", "pickle", "join"],
)
def test_store_grows_on_with_another_number_of_envs(transform, n_rounds):
    original = fill_store(create_store(), 3, n_rounds)
    expected = original.observations(original.targets)
    store = transform(original)
    step_count = len(store)
    fill_store(store, 2, 9)
    assert len(store) == store.n_env_steps == step_count + 18
    np.testing.assert_array_equal(store.observations(store.targets[: len(expected)]), expected)
    assert_sequences_follow_episodes(store)


def test_append_needs_start_with_the_same_number_of_envs():
    with pytest.raises(ValueError, match="2 envs, but 0 were started"):
        create_store().append(Step(np.zeros(2), np.zeros((2, 3)), np.zeros(2), np.zeros(2, bool), [{}, {}]))


def test_sampling_an_empty_store_is_an_error():
    with pytest.raises(ValueError, match="empty store"):
        create_store().sample(1, 1, np.random.default_rng(0))


def append_frames(store, frames):
    store.start(frames[:1])
    for frame in frames[1:]:
        store.append(Step(np.zeros(1), frame[None], np.zeros(1), np.zeros(1, bool), [{}]))


def test_frames_are_stored_once_and_growth_does_not_double_memory():
    frames = np.random.default_rng(0).integers(256, size=(500, 1, 84, 84), dtype=np.uint8)
    store = TransitionStore(create_image_space(1, 84, 84), spaces.Discrete(2))
    tracemalloc.start()
    append_frames(store, frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * frames.nbytes
    store = pickle.loads(pickle.dumps(store))
    append_frames(store, frames[::-1])
    assert store.nbytes < 1.05 * frames.nbytes
    np.testing.assert_array_equal(store.observations(store.targets), np.concatenate([frames[1:], frames[-2::-1]]))


def test_interleaved_envs_give_the_metrics_and_negatives_of_their_episodes():
    store = fill_store(create_store(), 3, 30)
    negatives = store.observations(store.sample_episode_observations(np.arange(90), np.random.default_rng(0)))
    targets = store.observations(store.targets)
    assert (negatives[:, :2] == targets[:, :2]).all() and (negatives[:, 2] != targets[:, 2]).all()
    model = pretrain(store, n_updates=2, seed=0)
    expected = compute_ranking_metrics(model, store, 3)
    store.sort_by_env()
    assert compute_ranking_metrics(model, store, 3) == pytest.approx(expected)


def test_batch_selects_next_observations_by_target_rows():
    batch = Batch.from_arrays(np.arange(4.0), np.zeros((2, 1)), target_rows=np.array([3, 2]))
    assert (batch.observations.tolist(), batch.next_observations.tolist()) == ([[0], [1]], [[3], [2]])
