"""A stored transition equals what the env returned and executed, and a given policy runs as in an SB3 rollout."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo
from helpers import FunctionEnv, NoiseEnv, create_image_space, make_agent
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize, VecVideoRecorder

from sb3_lwm import CuriosityCallback, PretrainCallback, WorldModel, collect_transitions, pretrain
from sb3_lwm.sb3.steps import get_current_step


def create_callback(**options):
    return PretrainCallback(n_steps=60, n_updates=2, **options)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.int8, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(2,), (4, 4), (2, 4, 4)])
def test_normalized_values_are_stored_and_scaled_as_floats(dtype, shape):
    space = spaces.Box(0, 255 if dtype is np.uint8 else 100, shape, dtype)
    venv = VecNormalize(make_vec_env(lambda: FunctionEnv(space, lambda step, rng: np.full(shape, 50 + step, dtype))))
    data = collect_transitions(venv, 100, seed=0)
    stored = data.observations(data.sources)
    assert stored.dtype == np.float32
    np.testing.assert_array_equal(stored[:10], venv.normalize_obs(np.stack([np.full(shape, 50 + i) for i in range(10)])))
    model = pretrain(data, n_updates=1, seed=0)
    assert 0.8 < model.encoder.scale(data.get_batch(np.arange(100)).observations[0]).std() < 1.2


def test_fine_tuned_agent_trains_on_the_normalized_floats_of_an_integer_box():
    env = FunctionEnv(spaces.Box(0, 100, (1,), np.int64), lambda step, rng: np.array([50 + step]))
    agent = make_agent(PPO, VecNormalize(make_vec_env(lambda: env))).learn(32, create_callback(frozen=False))
    assert len(np.unique(agent.rollout_buffer.observations)) == 10


def test_storage_widens_when_a_later_value_exceeds_the_spaces_dtype():
    env = FunctionEnv(spaces.Box(0, 20, (1,), np.uint8), lambda step, rng: np.array([step if step < 10 else 300.5]))
    data = collect_transitions(env, 20)
    assert data.observations(data.targets).ravel().tolist() == [*range(1, 10), 300.5] * 2


class MaskedEnv(NoiseEnv):
    """The first choice of each entry is always masked, and the second at every fourth step."""

    def __init__(self, action_space):
        super().__init__(spaces.Discrete(2), action_space, length=50)
        self.sizes = np.ravel(getattr(action_space, "nvec", 4))

    def action_masks(self):
        return np.concatenate([np.arange(size) > (self.steps % 4 == 0) for size in self.sizes])

    def step(self, action):
        assert (np.asarray(action) > (self.steps % 4 == 0)).all()
        return super().step(action)


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([4, 5])])
@pytest.mark.parametrize("has_policy", [False, True])
def test_actions_and_their_repeats_respect_the_masks(space, has_policy):
    env = MaskedEnv(space)
    policy = make_agent(MaskablePPO, env) if has_policy else None
    for repeat_probability, low, high in ((0, 0, 0.5), (0.9, 0.7, 1)):
        data = collect_transitions(env, 100, policy=policy, repeat_probability=repeat_probability, seed=0)
        assert low < np.mean(np.diff(data.actions, axis=0) == 0) < high
        np.testing.assert_array_equal(data.action_masks[:, 1], np.arange(100) % 50 % 4 != 0)


class ConstantPolicy:
    def __init__(self, action):
        self.action = np.array([action])

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return self.action, state


class EditAction(gym.Wrapper):
    def step(self, action):
        self.received = action.copy()
        action *= 0.1
        return super().step(action)


@pytest.mark.parametrize(
    "algorithm, options", [(PPO, {}), (PPO, dict(use_sde=True, policy_kwargs=dict(squash_output=True))), (SAC, {})]
)
def test_callbacks_read_the_action_that_the_env_received(algorithm, options):
    env = EditAction(gym.make("Pendulum-v1"))

    class CompareActions(BaseCallback):
        def _on_step(self):
            np.testing.assert_array_equal(get_current_step(self).actions[0], env.received)
            return self.n_calls < 20

    make_agent(algorithm, env, **options).learn(32, CompareActions())


def test_recorded_action_is_clipped_and_unaffected_by_an_env_that_edits_it():
    data = collect_transitions(EditAction(gym.make("Pendulum-v1")), 5, policy=ConstantPolicy([7.0]))
    assert (data.actions == 2).all()


def test_recurrent_policy_keeps_its_state_across_steps_and_calibration():
    agent, calls = make_agent(RecurrentPPO, policy_kwargs=dict(lstm_hidden_size=4)), []
    predict = agent.predict

    def record_call(observation, state, episode_start, deterministic):
        result = predict(observation, state, episode_start, deterministic)
        calls.append((state, result[1], episode_start[0]))
        return result

    agent.predict = record_call
    data = collect_transitions(VecNormalize(make_vec_env("CartPole-v1")), 100, policy=agent, seed=0)
    assert all(later[0] is earlier[1] for earlier, later in pairwise(calls))
    np.testing.assert_array_equal([call[2] for call in calls], np.diff(data.episodes, prepend=-1))


@pytest.mark.parametrize("algorithm, options", [(PPO, {}), (SAC, dict(train_freq=8))])
def test_gsde_noise_is_drawn_for_each_env_at_the_agents_frequency(algorithm, options):
    def create_env():
        return FunctionEnv(spaces.Box(0, 1, (2,)), lambda step, rng: np.ones(2, np.float32), spaces.Box(-99, 99, (1,)))

    agent = make_agent(algorithm, create_env(), use_sde=True, sde_sample_freq=4, **options)
    actions = collect_transitions(make_vec_env(create_env, 2), 24, policy=agent).actions.reshape(6, 4)
    assert (actions == actions[:, :1]).all() and len(np.unique(actions)) == 6


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecNormalize])
def test_observations_pass_through_the_agents_vec_normalize(wrap):
    def create_env():
        return make_vec_env(lambda: FunctionEnv(spaces.Box(0, 999, (1,)), lambda step, rng: np.float32([500 + step])))

    agent, inputs = make_agent(PPO, VecNormalize(create_env())).learn(32), []
    predict = agent.predict
    agent.predict = lambda observation, *args, **kwargs: inputs.append(observation) or predict(observation, *args, **kwargs)
    collect_transitions(wrap(create_env()), 10, policy=agent)
    np.testing.assert_array_equal(np.concatenate(inputs), agent.get_env().normalize_obs(500 + np.arange(10.0)[:, None]))


def test_seeded_atari_data_does_not_depend_on_the_game_in_progress():
    env = Monitor(AtariWrapper(gym.make("ale_py:BreakoutNoFrameskip-v4")))
    digests = set()
    for seed in (0, 1):
        env.reset(seed=seed)
        digests.add(collect_transitions(env, 70, seed=42).compute_digest())
    assert len(digests) == 1 and env.unwrapped.ale.lives() < 5
    env.reset()
    assert env.unwrapped.ale.lives() == 5


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, SubprocVecEnv])
def test_nested_recorders_skip_the_collected_episodes(vec_env_class, tmp_path):
    def create_env():
        env = RecordEpisodeStatistics(gym.make("CartPole-v1"))
        return Monitor(Monitor(env, str(tmp_path / "inner"), allow_early_resets=False), str(tmp_path / "outer"))

    venv = vec_env_class([create_env], **({"start_method": "fork"} if vec_env_class is SubprocVecEnv else {}))
    venv.reset()
    assert collect_transitions(venv, 100, seed=0).terminated.any()
    venv.reset()
    episode_count = sum(venv.step(np.zeros(1, dtype=int))[2].sum() for _ in range(15))
    assert len(load_results(str(tmp_path))) == 2 * episode_count == 2 * len(venv.get_attr("return_queue")[0]) > 0
    venv.close()


def test_video_recorders_skip_the_collected_episodes(tmp_path):
    env = RecordVideo(gym.make("CartPole-v1", render_mode="rgb_array"), str(tmp_path / "env"))
    venv = VecVideoRecorder(DummyVecEnv([lambda: env]), str(tmp_path / "venv"), lambda step: step == 0)
    collect_transitions(venv, 60, seed=0)
    assert not (env.recording or venv.recording or list(tmp_path.rglob("*.mp4")))
    venv.reset()
    assert env.recording and venv.recording
    env.recorded_frames, venv.recorded_frames = [], []


@pytest.mark.filterwarnings("ignore:Treating image space")
@pytest.mark.parametrize("shape", [(64, 1, 3), (20, 10, 12), (12, 20, 10), (5, 5, 5), (3, 9, 3), (9, 3, 3)])
def test_channel_order_is_sb3s_with_and_without_its_transposition(shape, tmp_path):
    env = NoiseEnv(create_image_space(*shape), spaces.Discrete(2))
    agent = make_agent(PPO, env, n_epochs=1)
    raw, transposed = (collect_transitions(source, 20, seed=0) for source in (env, agent.get_env()))
    assert raw.observation_space == transposed.observation_space == agent.observation_space
    assert raw.compute_digest() == transposed.compute_digest()
    agent.learn(32, create_callback(save_path=tmp_path / "model.lwm", model_kwargs=dict(conv_arch=[2], net_arch=[8])))
    model = WorldModel.load(tmp_path / "model.lwm")
    assert model.observation_space == agent.observation_space
    model.check_spaces(env.observation_space)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize("create_space", [spaces.Discrete, lambda n, dtype: spaces.MultiDiscrete([n, n], dtype)])
def test_finite_spaces_of_any_dtype_are_accepted(create_space, dtype):
    space = create_space(3, dtype=dtype)
    callback = create_callback(frozen=False, model_updates=1)
    make_agent(PPO, NoiseEnv(space, space), n_epochs=1).learn(32, callback)
    callback.world_model.check_spaces(*[create_space(3, dtype=np.int64)] * 2)
    with pytest.raises(ValueError, match="action space"):
        callback.world_model.check_spaces(space, create_space(4, dtype=dtype))


def test_actions_bounded_by_the_largest_float32_count_as_unbounded():
    bound = np.finfo(np.float32).max
    env, callback = NoiseEnv(spaces.Box(-1, 1, (2,)), spaces.Box(-bound, bound, (1,))), create_callback()
    assert 0.5 < collect_transitions(env, 100, seed=0).actions.std() < 2
    make_agent(PPO, env, n_epochs=1).learn(32, callback)
    predictions = callback.world_model.next(callback.world_model.encode(np.zeros((2, 2))), np.array([[-1.0], [1.0]]))
    assert predictions.isfinite().all() and not predictions[0].equal(predictions[1])


@pytest.mark.parametrize("callback_class", [PretrainCallback, CuriosityCallback])
def test_setups_that_sb3_runs_incorrectly_are_rejected_before_any_step(callback_class):
    env = NoiseEnv(spaces.Discrete(2), spaces.Discrete(3, start=-1))
    with pytest.raises(ValueError, match="start=0"):
        make_agent(PPO, env).learn(32, callback_class())
    assert env.steps == 0
    with pytest.raises(ValueError, match="start=0"):
        collect_transitions(env, 10, policy=make_agent(PPO, env))

    env = NoiseEnv(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,)))
    with pytest.raises(ValueError, match="VecNormalize inside a frame stack"):
        make_agent(SAC, VecFrameStack(VecNormalize(DummyVecEnv([lambda: env])), 2)).learn(32, callback_class())
    assert env.steps == 0
