import json
import sys
import warnings

import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ACTION_SPACES, OBSERVATION_SPACES, create_image_space
from minari.data_collector import EpisodeBuffer

from sb3_lwm import Transitions
from sb3_lwm.cli import main
from sb3_lwm.common.spaces import get_leaves_by_key, map_leaves, match_channel_order
from sb3_lwm.data.minari import from_minari

DATASET_ID, VECTOR, CHOICE = "test/data-v0", spaces.Box(-1, 1, (2,)), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def sample_rows(space, row_count):
    return map_leaves(lambda leaf: np.array([leaf.sample() for _ in range(row_count)]), space)


def create_episode(observation_space=VECTOR, action_space=CHOICE, **fields):
    """Three steps, with neither termination nor truncation."""
    defaults = dict(observations=sample_rows(observation_space, 4), actions=sample_rows(action_space, 3), rewards=[1, 2, 3])
    return EpisodeBuffer(**defaults | dict(terminations=[False] * 3, truncations=[False] * 3) | fields)


def write_dataset(episodes, observation_space=VECTOR, action_space=CHOICE, **options):
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            DATASET_ID, episodes, observation_space=observation_space, action_space=action_space, **options
        )


def test_pretrain_reads_the_steps_and_episode_ends():
    no_end, last, middle = [False, False, False], [False, False, True], [False, True, False]
    flags = [(last, no_end), (no_end, last), (last, last), (no_end, no_end), (middle, no_end)]
    episodes = [create_episode(terminations=terminations, truncations=truncations) for terminations, truncations in flags]
    write_dataset(episodes)
    main(f"pretrain --minari {DATASET_ID} --n-updates 5 --out m.lwm --save-transitions data.lwm".split())
    data, observations = Transitions.load("data.lwm"), np.array([episode.observations for episode in episodes])
    np.testing.assert_array_equal(data.observations(data.sources), observations[:, :-1].reshape(15, 2))
    np.testing.assert_array_equal(data.observations(data.targets), observations[:, 1:].reshape(15, 2))
    assert data.terminated.tolist() == last + no_end + last + no_end + middle
    assert data.truncated.tolist() == no_end + last + no_end + last + last
    assert data.episodes[-3:].tolist() == [4, 4, 5] and data.rewards.tolist() == [1, 2, 3] * 5


@pytest.mark.parametrize(
    "observation_space, action_space",
    [(space, CHOICE) for space in OBSERVATION_SPACES.values()] + [(VECTOR, space) for space in ACTION_SPACES.values()],
)
def test_values_of_every_space_are_preserved(observation_space, action_space):
    episode = create_episode(observation_space, action_space)
    write_dataset([episode], observation_space, action_space)
    data = from_minari(DATASET_ID)
    np.testing.assert_array_equal(data.actions, episode.actions)
    for key, actual in get_leaves_by_key(data.observations(data.targets)).items():
        expected = get_leaves_by_key(episode.observations)[key][1:]
        np.testing.assert_allclose(actual, match_channel_order(expected, get_leaves_by_key(data.observation_space)[key]), 1e-6)


def test_equivalent_dtypes_and_unit_axes_are_converted():
    observations = sample_rows(VECTOR, 4).astype(np.float16)
    fields = dict(actions=np.array([[0.0], [1.0], [1.0]]), rewards=np.ones((3, 1)), terminations=[0.0, 0.0, 1.0])
    write_dataset([create_episode(observations=observations, **fields)])
    data = from_minari(DATASET_ID)
    np.testing.assert_array_equal(data.observations(data.sources), observations[:-1])
    assert data.actions.tolist() == [0, 1, 1] and data.terminated.tolist() == [False, False, True]


@pytest.mark.parametrize("jpeg_encoding", [True, False])
def test_jpeg_frames_cause_a_warning(jpeg_encoding, recwarn):
    episode = create_episode(create_image_space(32, 32))
    write_dataset([episode], create_image_space(32, 32), jpeg_encoding=jpeg_encoding)
    data = from_minari(DATASET_ID)
    assert np.array_equal(data.observations(data.sources), episode.observations[:-1]) != jpeg_encoding
    assert any("JPEG" in str(warning.message) for warning in recwarn) == jpeg_encoding


@pytest.mark.parametrize(
    "space, fields, message",
    [
        (VECTOR, dict(observations=np.zeros((3, 2))), r"observations of episode 1 have shape \(3, 2\).*\(4, 2\)"),
        (VECTOR, dict(observations=np.zeros((5, 2))), r"shape \(5, 2\)"),
        (VECTOR, dict(observations=np.zeros((4, 3))), r"shape \(4, 3\)"),
        (VECTOR, dict(observations=np.full((4, 2), np.nan)), "observations of episode 1 hold nan at step 0"),
        (VECTOR, dict(actions=[0, 1]), r"actions of episode 1 have shape \(2,\)"),
        (VECTOR, dict(actions=[0, 2, 1]), "actions of episode 1 hold 2 at step 1"),
        (VECTOR, dict(actions=[0, 1, 0.5]), "hold 0.5 at step 2"),
        (VECTOR, dict(rewards=[0, np.inf, 0]), "rewards of episode 1 hold inf"),
        (VECTOR, dict(terminations=[False]), "terminations of episode 1"),
        (create_image_space(2, 2), dict(observations=np.full((4, 2, 2), 300)), "hold 300"),
        (spaces.Dict(a=VECTOR), dict(observations={"a": np.zeros((3, 2))}), r"shape \(3, 2\)"),
    ],
)
def test_an_inconsistent_episode_is_rejected(space, fields, message):
    write_dataset([create_episode(space), create_episode(space, **fields)], space)
    with pytest.raises(ValueError, match=f"{DATASET_ID}.*{message}"):
        from_minari(DATASET_ID)


@pytest.mark.parametrize(
    "space, observations",
    [
        (spaces.Dict(goal=spaces.Dict(door=VECTOR)), {"goal": {"door": np.zeros((4, 2))}}),
        (spaces.Tuple([VECTOR, CHOICE]), (np.zeros((4, 2)), np.zeros(4, int))),
        (spaces.Text(5), ["go"] * 4),
    ],
)
def test_an_unsupported_space_is_rejected(space, observations):
    write_dataset([create_episode(observations=observations)], space)
    with pytest.raises(ValueError, match=f"{DATASET_ID}.*{type(space).__name__}"):
        from_minari(DATASET_ID)


def test_metadata_without_spaces_imports_only_registered_envs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "named_by_dataset.py").touch()
    write_dataset([create_episode(observations=np.zeros((4, 4)))], None, None, env="CartPole-v1")
    path = tmp_path / DATASET_ID / "data" / "metadata.json"
    text = json.dumps({key: value for key, value in json.loads(path.read_text()).items() if not key.endswith("_space")})
    path.write_text(text)
    assert len(from_minari(DATASET_ID)) == 3
    path.write_text(text.replace("gymnasium.envs.classic_control.cartpole", "named_by_dataset"))
    with pytest.raises(ValueError, match="entry point named_by_dataset"):
        from_minari(DATASET_ID)
    assert "named_by_dataset" not in sys.modules
