"""Curiosity with SB3 agents."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ACTION_SPACES,
    ALGORITHMS,
    OBSERVATION_SPACES,
    AllActionsMask,
    ClockEnv,
    create_default_env,
    create_noise_venv,
    flatten_weights,
    make_agent,
)
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_lwm import CuriosityCallback, PlainExtractor, PretrainCallback, VecCuriosity, collect_transitions, pretrain
from sb3_lwm.curiosity import BONUSES, Bonus, BonusResult


class StepReached(Bonus):
    """On a ClockEnv, a bonus of 1 for reaching step 3."""

    def compute_bonus(self, batch):
        return BonusResult(th.as_tensor(batch.next_observations[:, 2] == 3).float())


class ActionEchoEnv(gym.Env):
    """The observation is the last action, flattened."""

    def __init__(self, action_space):
        self.action_space, self.observation_space = action_space, spaces.Box(-9, 9, (spaces.flatdim(action_space),))

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape, dtype=np.float32), {}

    def step(self, action):
        return spaces.flatten(self.action_space, action).astype(np.float32), 0.0, False, False, {}


def create_clock_venv(lengths=(3,)):
    return DummyVecEnv([lambda: ClockEnv(lengths=lengths)] * 2)


def create_single_venv(env):
    return DummyVecEnv([lambda: env])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_wrapping_the_env_changes_what_every_algorithm_learns(algorithm):
    zero_scale_agent, agent = (
        make_agent(algorithm, VecCuriosity(create_single_venv(create_default_env(algorithm)), scale=scale)).learn(64)
        for scale in (0.0, 1.0)
    )
    assert not th.equal(flatten_weights(zero_scale_agent.policy), flatten_weights(agent.policy))
    assert agent.curiosity.learner.optimizer.state


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_all_bonuses_support_every_observation_space(observations, algorithm):
    venv = VecCuriosity(
        create_noise_venv(OBSERVATION_SPACES[observations], spaces.Discrete(3)), bonus=list(BONUSES), combine="sum"
    )
    agent = make_agent(algorithm, venv, policy_kwargs={"features_extractor_class": PlainExtractor})
    curiosity = agent.learn(64).curiosity
    assert all(scale.totals[1] > 0 for scale in curiosity.scales)
    # Every layer of the encoder is trained, whichever leaf it reads
    assert all(curiosity.learner.optimizer.state[weight]["exp_avg"].any() for weight in curiosity.model.encoder.parameters())
    assert th.float64 not in {tensor.dtype for tensor in curiosity.state_dict().values()}


@pytest.mark.parametrize("algorithm, actions", [*((PPO, name) for name in ACTION_SPACES), (SAC, "box")])
def test_the_module_reads_the_action_that_the_env_executed(algorithm, actions):
    class ActionCheck(Bonus):
        def compute_bonus(self, batch):
            executed = batch.next_observations
            np.testing.assert_allclose(
                [spaces.flatten(space, action) for action in batch.transitions.actions.flatten(0, 1).numpy()],
                executed,
                atol=1e-5,
            )
            return BonusResult(th.ones(len(executed)))

    space = ACTION_SPACES[actions]
    agent = make_agent(algorithm, ActionEchoEnv(space)).learn(44, CuriosityCallback(["icm", ActionCheck]))
    assert agent.curiosity.scales[1].totals[0] == 64


def test_bonus_on_the_terminal_observation_propagates_to_earlier_advantages():
    baseline, agent = (
        make_agent(
            PPO,
            VecCuriosity(create_clock_venv(), bonus=StepReached, scale=scale, cap=1, center=False),
            n_steps=6,
            batch_size=12,
        ).learn(12)
        for scale in (0.0, 0.5)
    )
    differences = agent.rollout_buffer.advantages - baseline.rollout_buffer.advantages
    decay = baseline.gamma * baseline.gae_lambda
    np.testing.assert_allclose(differences.ravel(), np.tile([0.5 * decay**2, 0.5 * decay, 0.5], 4), atol=1e-5)


@pytest.mark.parametrize("reward, is_failure", [(1.0, False), (0.0, True), (-1.0, False)])
def test_centered_intrinsic_rewards_sum_to_zero_except_that_a_termination_without_a_reward_is_charged(reward, is_failure):
    def create_venv():
        return DummyVecEnv([lambda: gym.wrappers.TransformReward(ClockEnv(), lambda _: reward)] * 2)

    baseline, agent = (
        make_agent(PPO, VecCuriosity(create_venv(), bonus=StepReached, scale=scale, cap=1), n_steps=6).learn(12)
        for scale in (0.0, 0.3)
    )
    differences = agent.rollout_buffer.rewards - baseline.rollout_buffer.rewards
    expected = np.tile([-0.1, -0.1, 0.2], (2, 2))
    # The first episode terminates, and the second is truncated.
    expected[:, 2] -= 0.1 / (1 - agent.gamma) * is_failure
    np.testing.assert_allclose(differences.T, expected, atol=1e-5)


def test_zero_bonus_preserves_the_bootstrap_value_of_an_unfinished_episode():
    baseline, zero_scale_agent = (
        make_agent(PPO, wrap(create_clock_venv((50,)))).learn(64) for wrap in (lambda v: v, lambda v: VecCuriosity(v, scale=0))
    )
    assert (baseline.rollout_buffer.returns[-1] != baseline.rollout_buffer.rewards[-1, -1]).all()
    buffer = zero_scale_agent.rollout_buffer
    last_value = (buffer.returns[-1, 0] - buffer.rewards[-1, -1]) / zero_scale_agent.gamma
    untrained = make_agent(PPO, create_clock_venv((50,))).policy.cpu()
    assert last_value == pytest.approx(untrained.predict_values(th.as_tensor(zero_scale_agent._last_obs))[-1].item(), abs=1e-5)


def test_module_reads_the_stacked_frames():
    venv = VecFrameStack(VecCuriosity(make_atari_env("ale_py:PongNoFrameskip-v4", 1, seed=0)), 4)
    agent = PPO("CnnPolicy", venv, n_steps=16, batch_size=16, n_epochs=1).learn(16)
    assert agent.curiosity.model.observation_space.shape == (4, 84, 84)


@pytest.mark.parametrize("evaluation_has_wrapper", [False, True])
def test_scores_are_extrinsic_and_evaluation_does_not_train_the_module(evaluation_has_wrapper, tmp_path):
    def create_venv(has_wrapper):
        inner = create_single_venv(Monitor(gym.make("CartPole-v1", max_episode_steps=20)))
        return VecNormalize(VecCuriosity(inner, scale=10) if has_wrapper else inner)

    evaluation = EvalCallback(create_venv(evaluation_has_wrapper), eval_freq=32, log_path=str(tmp_path), verbose=0)
    agent = make_agent(PPO, create_venv(True)).learn(128, evaluation)
    assert evaluation.evaluations_results == evaluation.evaluations_length != []
    assert all(episode["r"] == episode["l"] for episode in agent.ep_info_buffer)
    before = flatten_weights(agent.curiosity)
    rewards, lengths = evaluate_policy(agent, agent.env, return_episode_rewards=True)
    assert rewards == lengths and th.equal(before, flatten_weights(agent.curiosity))


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_module_is_saved_with_the_agent_and_resumes(algorithm, tmp_path):
    agent = make_agent(algorithm).learn(64, CuriosityCallback(["icm", "first_visit"]))
    agent.save(tmp_path / "agent")
    resumed = algorithm.load(tmp_path / "agent", create_default_env(algorithm))
    assert th.equal(flatten_weights(resumed.curiosity), flatten_weights(agent.curiosity))
    resumed.learn(64, CuriosityCallback(["icm", "first_visit"]))
    first, second = (next(iter(model.curiosity.learner.optimizer.state.values()))["step"] for model in (agent, resumed))
    assert second == 2 * first
    with pytest.raises(ValueError, match="was trained with the bonus"):
        resumed.learn(64, CuriosityCallback("rnd"))


def test_the_bonus_is_capped_scheduled_and_logged(tmp_path):
    agent = make_agent(PPO)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(128, CuriosityCallback(scale="lin_2", cap=1e-3))
    log = pd.read_csv(tmp_path / "progress.csv")
    np.testing.assert_allclose(log["curiosity/bonus"], [2e-3, 1.5e-3, 1e-3, 0.5e-3], atol=1e-8)
    np.testing.assert_allclose(log["curiosity/forward_loss"], log["curiosity/raw_icm"], rtol=1e-4)
    # From the loss of a uniform prediction of two actions
    assert log["curiosity/inverse_loss"][0] == pytest.approx(np.log(2), abs=0.05)
    assert log["curiosity/inverse_accuracy"].iloc[-1] == pytest.approx(agent.curiosity.metrics["inverse_accuracy"])


@pytest.mark.parametrize("algorithm, expected", [(PPO, [1, 0.5, 1]), (DQN, [0, 0, 0])])
def test_the_schedule_follows_each_call_of_learn(algorithm, expected):
    progress = []
    callback = CuriosityCallback(scale=lambda remaining: progress.append(remaining) or 0.0)
    agent = make_agent(algorithm, **({"learning_starts": 0, "train_freq": 32} if algorithm is DQN else {}))
    agent.learn(32, callback).learn(32, callback, reset_num_timesteps=False).learn(32, callback)
    assert progress == expected


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("stop_step", [None, 40])
def test_episodic_state_lasts_as_long_as_the_episode(algorithm, stop_step):
    def count_first_visits():
        return agent.curiosity.scales[0].totals[1]

    env = gym.wrappers.TransformObservation(ClockEnv(lengths=(0,)), lambda state: int(state[2]) % 5, spaces.Discrete(5))
    agent = make_agent(algorithm, VecCuriosity(create_single_venv(env), bonus="first_visit"))
    agent.learn(64, lambda *_: agent.num_timesteps != stop_step).learn(32, reset_num_timesteps=False)
    assert count_first_visits() == 4
    agent.learn(32)
    assert count_first_visits() == 8


class HalvingRolloutBuffer(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values / 2, dones)


@pytest.mark.parametrize(
    "algorithm, options", [(RecurrentPPO, {}), (MaskablePPO, {}), (A2C, {"rollout_buffer_class": HalvingRolloutBuffer})]
)
def test_rollout_buffers_match_those_of_an_env_that_adds_the_bonus(algorithm, options):
    def create_env(bonus):
        env = ClockEnv(lengths=(3, 5))
        return AllActionsMask(gym.wrappers.TransformReward(env, lambda _: bonus * (env.state[2] == 3)))

    expected = make_agent(algorithm, create_env(0.5), n_steps=7, **options).learn(7)
    agent = make_agent(algorithm, create_env(0), n_steps=7, **options).learn(
        7, CuriosityCallback(StepReached, 0.5, cap=1, center=False)
    )
    np.testing.assert_allclose(agent.rollout_buffer.returns, expected.rollout_buffer.returns, atol=1e-5)


def test_changed_options_are_rejected_on_resume_and_others_are_kept(cartpole_model, tmp_path):
    options = dict(bonus="e3b", bonus_kwargs={"ridge": 0.5}, model_kwargs={"net_arch": [8]}, learning_rate=0.01)
    make_agent(PPO).learn(32, CuriosityCallback(**options)).save(tmp_path / "agent")
    agent = PPO.load(tmp_path / "agent", create_default_env(PPO))
    for changes, message in (
        (dict(bonus_kwargs={"ridge": 1.0}), "ridge 0.5, not 1.0"),
        (dict(bonus_kwargs={"inverse_arch": [4]}), "inverse_arch"),
        (dict(model_kwargs={"net_arch": [8, 8]}), "net_arch"),
        (dict(model_kwargs=None, world_model=cartpole_model), "world_model"),
    ):
        with pytest.raises(ValueError, match=message):
            agent.learn(32, CuriosityCallback(**options | changes))
    unchanged = dict(bonus_kwargs={"ridge": "5e-1", "inverse_arch": [128]}, model_kwargs={"net_arch": (8,), "encoder": "flat"})
    agent.learn(32, CuriosityCallback("e3b", **unchanged)).learn(32, CuriosityCallback("e3b"))
    assert agent.curiosity.scales[0].totals[0] == 96 and agent.curiosity.learner.optimizer.param_groups[0]["lr"] == 0.01


def test_resume_accepts_the_same_world_model_even_if_its_file_is_deleted(cartpole_model, tmp_path):
    path = tmp_path / "model.lwm"
    cartpole_model.save(path)
    make_agent(PPO).learn(32, CuriosityCallback(world_model=path)).save(tmp_path / "agent")
    agent = PPO.load(tmp_path / "agent", create_default_env(PPO)).learn(32, CuriosityCallback(world_model=cartpole_model))
    agent.curiosity.model.save(path)
    with pytest.raises(ValueError, match="world_model"):
        agent.learn(32, CuriosityCallback(world_model=path))
    path.unlink()
    assert agent.learn(32, CuriosityCallback(world_model=path)).curiosity.scales[0].totals[0] == 96


def test_a_world_model_under_other_statistics_than_the_encoder_is_rejected():
    def create_venv():
        return VecNormalize(make_vec_env("CartPole-v1", 2))

    first, second = (pretrain(collect_transitions(create_venv(), 60, seed=seed), n_updates=1) for seed in (0, 1))
    agent = make_agent(PPO, create_venv(), dict(world_model=first))
    with pytest.raises(ValueError, match="statistics"):
        agent.learn(64, CuriosityCallback(world_model=second))
    np.testing.assert_array_equal(agent.env.obs_rms.var, first.normalization["/var"])
    assert agent.learn(64, CuriosityCallback(world_model=first)).curiosity.scales[0].totals[0] == 64


class TransformedStep(Bonus):
    def __init__(self, model, transform=abs, weights=None):
        super().__init__(model)
        self.transform = transform

    def compute_bonus(self, batch):
        return BonusResult(self.transform(batch.next_latents[:, 0]))


def test_a_custom_bonus_saves_and_resumes_with_options_that_are_not_json(tmp_path):
    callback = CuriosityCallback(TransformedStep, bonus_kwargs={"transform": lambda x: x**2, "weights": np.arange(3)})
    make_agent(PPO).learn(32, callback).save(tmp_path / "agent")
    agent = PPO.load(tmp_path / "agent", create_default_env(PPO)).learn(32, callback)
    assert agent.curiosity.bonuses[0].transform(3) == 9


@pytest.mark.parametrize(
    "algorithm, options, name",
    [
        (PPO, dict(bonus="count", bonus_kwargs={"ignore_noise": True}), "ignore_noise"),
        (PPO, dict(bonus="ride", bonus_kwargs={"exact": True, "n_hash_bits": 8}), "n_hash_bits"),
        (PPO, dict(bonus="rnd", bonus_kwargs={"inverse_arch": [4]}), "inverse_arch"),
        (PPO, dict(bonus="e3b", bonus_kwargs={"forward_weight": 0.2}), "forward_weight"),
        (PPO, dict(bonus="new_values", learning_rate=0.1), "learning_rate"),
        (PPO, dict(combine="sum"), "combine"),
        (DQN, dict(batch_size=64), "batch_size"),
    ],
)
def test_options_without_effect_are_rejected(algorithm, options, name):
    with pytest.raises(ValueError, match=f"{name}=.* has no effect"):
        make_agent(algorithm).learn(32, CuriosityCallback(**options))


def test_module_is_initialized_from_a_pretrained_model(cartpole_model):
    agent = make_agent(PPO).learn(32, CuriosityCallback(world_model=cartpole_model, learning_rate=1e-6))
    assert 0 < (flatten_weights(agent.curiosity.model) - flatten_weights(cartpole_model)).abs().max() < 1e-5


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_result_is_independent_of_the_order_with_pretrain_callback(algorithm):
    first, second = (
        make_agent(algorithm).learn(64, [PretrainCallback(n_steps=100, n_updates=5), CuriosityCallback(scale=1)][::order])
        for order in (1, -1)
    )
    assert th.equal(flatten_weights(first.policy), flatten_weights(second.policy))
    assert th.equal(flatten_weights(first.curiosity), flatten_weights(second.curiosity))


def test_wrapper_and_callback_together_add_one_bonus_or_are_rejected():
    callback_only = make_agent(PPO, create_clock_venv()).learn(64, CuriosityCallback(scale=1))
    combined = make_agent(PPO, VecCuriosity(create_clock_venv())).learn(64, CuriosityCallback(scale=1))
    assert th.equal(flatten_weights(callback_only.policy), flatten_weights(combined.policy))
    with pytest.raises(ValueError, match="Move them to the callback"):
        make_agent(PPO, VecCuriosity(create_clock_venv(), scale=1)).learn(64, CuriosityCallback())
    with pytest.raises(ValueError, match="twice"):
        make_agent(PPO, VecCuriosity(VecCuriosity(create_clock_venv()))).learn(64)


def test_invalid_options_raise_with_a_hint():
    for options, message in (({"bonus": "icn"}, "'icm'"), ({"scal": 1}, "'scale'"), ({"scale": "log_1"}, "lin_<number>")):
        with pytest.raises(ValueError, match=message):
            VecCuriosity(make_vec_env("CartPole-v1"), **options)


def measure_intrinsic_rewards(create_venv, **options):
    baseline, agent = (
        make_agent(PPO, create_venv(), n_steps=6).learn(12, CuriosityCallback(StepReached, cap=1, **options | scale))
        for scale in ({"scale": 0}, {})
    )
    return agent, (agent.rollout_buffer.rewards - baseline.rollout_buffer.rewards).max()


@pytest.mark.parametrize("factor, offset, expected", [(1, 0, 0.004), (500, -100, 2), (0, -3, 0.004)])
def test_the_default_scale_follows_the_range_of_the_rewards(factor, offset, expected, tmp_path):
    def create_venv():
        return DummyVecEnv([lambda: gym.wrappers.TransformReward(ClockEnv(), lambda reward: factor * reward + offset)] * 2)

    agent, intrinsic_reward = measure_intrinsic_rewards(create_venv, center=False)
    assert intrinsic_reward == pytest.approx(expected, rel=1e-3)
    agent.save(tmp_path / "agent")
    assert list(PPO.load(tmp_path / "agent").curiosity.reward_bounds) == [offset, factor + offset]


def test_the_default_scale_is_in_the_units_of_normalized_rewards():
    def create_venv():
        return VecNormalize(
            DummyVecEnv([lambda: gym.wrappers.TransformReward(ClockEnv(), lambda r: 500 * r)] * 2), norm_obs=False
        )

    agent, intrinsic_reward = measure_intrinsic_rewards(create_venv, center=False)
    assert intrinsic_reward == pytest.approx(0.004 * agent.env.normalize_reward(np.array(500.0)), rel=1e-3)


def test_the_module_can_start_from_the_agents_world_model():
    callbacks = [CuriosityCallback("e3b", world_model=True), PretrainCallback("contrastive", n_steps=80, n_updates=2)]
    agent = make_agent(PPO).learn(0, callbacks)
    assert th.equal(flatten_weights(agent.curiosity.model), flatten_weights(callbacks[1].world_model))
    assert agent.learn(32, callbacks).curiosity.has_data
    with pytest.raises(ValueError, match="world_model=True needs"):
        make_agent(PPO).learn(32, callbacks[0])
