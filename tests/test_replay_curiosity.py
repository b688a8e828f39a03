"""Intrinsic rewards in every replay buffer, compared with the stock buffer on an env that adds the same reward itself."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import make_agent
from rl_zoo3.callbacks import ParallelTrainCallback
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lwm import CuriosityCallback
from sb3_lwm.curiosity import Bonus, BonusResult

SCALE = 0.25
OFFSET = 300


class CounterEnv(gym.Env):
    """The observation is OFFSET plus the step of the episode. The reward is the action, plus ``bonus`` at step 3."""

    action_space = spaces.Discrete(2)

    def __init__(self, index, bonus, has_goals):
        self.episode, self.bonus, self.has_goals = index, bonus, has_goals
        space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = (
            spaces.Dict(observation=space, achieved_goal=space, desired_goal=space) if has_goals else space
        )

    def get_observation(self):
        value = np.array([OFFSET + self.step_count], dtype=np.float32)
        return dict(observation=value, achieved_goal=value, desired_goal=np.zeros_like(value)) if self.has_goals else value

    def reset(self, *, seed=None, options=None):
        self.episode, self.step_count = self.episode + 1, 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        is_last, is_timeout = self.step_count == (3, 5, 2)[self.episode % 3], self.episode % 2 == 1
        reward = action + self.bonus * (self.step_count == 3)
        return self.get_observation(), reward, is_last and not is_timeout, is_last and is_timeout, {}

    def compute_reward(self, achieved_goal, desired_goal, infos):
        return (-1.0 * (achieved_goal != desired_goal) + self.bonus * (achieved_goal == OFFSET + 3))[:, 0]


class LifelongThirdStep(Bonus):
    uses_latents = False

    def compute_bonus(self, batch):
        observations, targets = batch.all_observations, batch.target_rows
        if isinstance(observations, dict):
            assert not observations["desired_goal"].any()
            observations = observations["observation"]
        np.testing.assert_array_equal(observations[targets], observations[: len(targets)] + 1)
        return BonusResult(th.as_tensor(observations[targets, 0] == OFFSET + 3).float())


class EpisodicThirdStep(LifelongThirdStep):
    is_episodic = True

    def reset_episodic_state(self, n_envs):
        self.step_counts = np.zeros(n_envs)

    def compute_bonus(self, batch):
        bonuses = []
        for dones in batch.dones:
            self.step_counts += 1
            bonuses.append(self.step_counts == 3)
            self.step_counts[dones] = 0
        return BonusResult(th.as_tensor(np.concatenate(bonuses)).float())


class SamplingDQN(DQN):
    """Records the batches that it would train on."""

    def _setup_model(self):
        super()._setup_model()
        self.batches = []

    def train(self, gradient_steps, batch_size):
        self.batches.append(self.replay_buffer.sample(batch_size, env=self._vec_normalize_env))


class ReversingBuffer(ReplayBuffer):
    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        return type(samples)(*(values.flip(0) for values in samples[:5]))


class RecencyBuffer(ReplayBuffer):
    """Bypasses overrides of ``_get_samples``, as prioritized buffers do."""

    def sample(self, batch_size, env=None):
        return super()._get_samples((self.pos - 1 - np.arange(batch_size) % self.size()) % self.buffer_size, env)


BUFFER_OPTIONS = {
    "default": {},
    "dict": dict(has_goals=True),
    "n-step": dict(n_steps=4),
    "no timeouts": dict(replay_buffer_kwargs=dict(handle_timeout_termination=False)),
    "n-step class": dict(
        replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs=dict(gamma=0.5, handle_timeout_termination=False)
    ),
    "optimized memory": dict(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False)),
    "by episode": dict(n_envs=1, train_freq=(2, "episode")),
    "reordering subclass": dict(replay_buffer_class=ReversingBuffer),
    "bypassing subclass": dict(replay_buffer_class=RecencyBuffer),
} | {
    f"her {name} {count}": dict(
        has_goals=True,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs=dict(goal_selection_strategy=name, n_sampled_goal=count),
    )
    for name, count in [("future", 4), ("final", 4), ("episode", 4), ("future", 0)]
}
parametrize_bonuses = pytest.mark.parametrize("bonus", [LifelongThirdStep, EpisodicThirdStep])


def create_agent(env_bonus=0.0, n_envs=2, has_goals=False, wrapper=lambda venv: venv, **options):
    venv = DummyVecEnv([lambda index=index: CounterEnv(index, env_bonus, has_goals) for index in range(n_envs)])
    options = dict(buffer_size=46, learning_starts=12, batch_size=32, policy_kwargs=dict(net_arch=[]), device="cpu") | options
    return make_agent(SamplingDQN, wrapper(venv), **options)


def create_callback(bonus):
    # A bonus of 1 is at least its RMS, so the cap makes its reward exactly SCALE
    return CuriosityCallback(bonus, scale=SCALE, cap=1, center=False, model_kwargs=dict(net_arch=[], transition_arch=[4]))


def get_rewards(agent):
    assert agent.batches
    return th.cat([batch.rewards for batch in agent.batches])


@parametrize_bonuses
@pytest.mark.parametrize("name", BUFFER_OPTIONS)
def test_every_sample_gets_the_bonus_of_its_real_transition(name, bonus):
    expected = create_agent(SCALE, **BUFFER_OPTIONS[name]).learn(60).learn(40, reset_num_timesteps=False)
    agent = create_agent(**BUFFER_OPTIONS[name]).learn(60, create_callback(bonus))
    agent.learn(40, create_callback(bonus), reset_num_timesteps=False)
    th.testing.assert_close(get_rewards(agent), get_rewards(expected))
    assert type(agent.replay_buffer) is type(expected.replay_buffer)
    assert agent.replay_buffer.full and set(agent.replay_buffer.rewards.ravel()) <= {0, 1}


@parametrize_bonuses
@pytest.mark.parametrize("first_run_has_curiosity", [False, True])
def test_loaded_transitions_from_a_run_without_curiosity_get_their_bonus(bonus, first_run_has_curiosity, tmp_path):
    rewards = []
    for env_bonus, callback in ((SCALE, None), (0.0, create_callback(bonus))):
        # All episodes end after each 20 steps
        agent = create_agent(env_bonus, buffer_size=200).learn(40, callback if first_run_has_curiosity else None)
        agent.learn(40, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
        agent.load_replay_buffer(tmp_path / "buffer")
        agent.batches.clear()
        rewards.append(get_rewards(agent.learn(24, callback, reset_num_timesteps=False)))
    th.testing.assert_close(*rewards)


def test_episodic_bonuses_are_computed_again_for_a_buffer_that_was_overwritten_without_curiosity():
    agent = create_agent().learn(40, create_callback(EpisodicThirdStep)).learn(80, reset_num_timesteps=False)
    buffer = agent.learn(8, create_callback(EpisodicThirdStep), reset_num_timesteps=False).replay_buffer
    # The oldest episodes are incomplete
    rows = np.arange(buffer.pos - 18, buffer.pos)
    np.testing.assert_array_equal(buffer.episodic_bonuses[0, rows] > 0, buffer.next_observations[rows, :, 0] == OFFSET + 3)


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_overwritten_terminal_observations_are_not_used():
    agent = create_agent(**BUFFER_OPTIONS["optimized memory"]).learn(32)
    # The bonus asserts that each transition is real
    agent.learn(24, create_callback(LifelongThirdStep)).learn(24, create_callback(LifelongThirdStep))
    assert (get_rewards(agent) % 1 == SCALE).any()


def test_n_step_replay_keeps_unwritten_rows_out_of_the_input_scaling():
    agent = create_agent(n_steps=3, buffer_size=1000).learn(40, CuriosityCallback())
    scaling = agent.curiosity.model.encoder.scalings[0]
    assert (scaling.mean.item(), scaling.std.item()) == (OFFSET, 5)


def test_the_bonus_is_in_normalized_units_and_reads_normalized_observations():
    class LargeObservation(LifelongThirdStep):
        def compute_bonus(self, batch):
            return BonusResult(th.as_tensor(batch.next_observations[:, 0] > 0.5).float())

    baseline = create_agent(wrapper=VecNormalize).learn(60)
    agent = create_agent(wrapper=VecNormalize).learn(60, create_callback(LargeObservation))
    is_large = th.cat([batch.next_observations for batch in baseline.batches]) > 0.5
    assert 0 < is_large.float().mean() < 1
    th.testing.assert_close(get_rewards(agent) - get_rewards(baseline), SCALE * is_large)


@pytest.mark.parametrize("name", ["n-step", "optimized memory", "her future 4"])
def test_a_buffer_that_is_saved_after_an_interrupted_sample_is_a_stock_buffer(name, tmp_path):
    class InterruptingBonus(LifelongThirdStep):
        def compute_bonus(self, batch):
            raise KeyboardInterrupt

    agent = create_agent(**BUFFER_OPTIONS[name])
    with pytest.raises(KeyboardInterrupt):
        agent.learn(60, create_callback(InterruptingBonus))
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    data = (tmp_path / "buffer.pkl").read_bytes()
    loaded = pickle.loads(data)
    assert b"sb3_lwm" not in data and type(loaded) is agent.replay_buffer_class
    assert set(loaded.rewards.ravel()) <= {0, 1} and type(loaded.actions) is np.ndarray
    # The bonus would interrupt this too
    assert agent.learn(8, reset_num_timesteps=False).batches


def test_steps_of_a_stopped_rollout_get_their_episodic_bonus():
    agent = create_agent(buffer_size=200)
    agent.learn(100, [create_callback(EpisodicThirdStep), ConvertCallback(lambda *_: agent.num_timesteps < 8)])
    buffer = agent.learn(8, create_callback(EpisodicThirdStep)).replay_buffer
    np.testing.assert_array_equal(buffer.episodic_bonuses[0, :3] > 0, buffer.next_observations[:3, :, 0] == OFFSET + 3)
    assert buffer.episodic_bonuses[0, :3].any()


def test_unsupported_sampling_is_rejected():
    class FlatIndexBuffer(ReplayBuffer):
        def sample(self, batch_size, env=None):
            fields = self.observations, self.actions, self.next_observations, self.dones, self.rewards
            return ReplayBufferSamples(*(self.to_torch(values.reshape(-1, 1)[:batch_size]) for values in fields))

    with pytest.raises(ValueError, match=r"FlatIndexBuffer\.sample"):
        create_agent(replay_buffer_class=FlatIndexBuffer).learn(24, CuriosityCallback())
    with pytest.raises(ValueError, match="ParallelTrainCallback"):
        make_agent(SAC).learn(8, [CuriosityCallback(), ParallelTrainCallback()])


@pytest.mark.parametrize("n_steps", [1, 3])
def test_by_default_a_replayed_failure_is_charged_and_a_timeout_is_not(n_steps):
    venv = DummyVecEnv([lambda: gym.wrappers.TransformReward(CounterEnv(0, 0, False), lambda _: 0.0)])
    agent = SamplingDQN("MlpPolicy", venv, learning_starts=0, train_freq=60, batch_size=500, n_steps=n_steps, seed=0)
    (batch,) = agent.learn(60, CuriosityCallback(LifelongThirdStep, scale=SCALE, cap=1)).batches
    is_failure = batch.dones.bool()
    assert batch.rewards[is_failure].max() < -5 * SCALE and batch.rewards[~is_failure].abs().max() < SCALE
