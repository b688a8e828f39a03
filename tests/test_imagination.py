"""ImaginationCallback trains stock SB3 policies, in any units, and hands them over."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import zoo
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked_policy
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_lwm import CuriosityCallback, ImaginationCallback, PlainExtractor, PretrainCallback, collect_transitions
from sb3_lwm.imagination.actor_critic import Backup, Rollouts, compute_lambda_returns
from sb3_lwm.imagination.exploration import compute_novelty_weight
from sb3_lwm.imagination.guard import UpdateGuard
from sb3_lwm.imagination.progress import Progress
from sb3_lwm.sb3.adapters import create_adapter

SMALL = dict(
    model_kwargs=dict(transition_arch=[32], reward_arch=[32]),
    critic_dim=32,
    horizon=4,
    n_rollouts=48,
    model_updates=70,
    policy_updates=15,
    learning_rate=3e-3,
    warmup_steps=200,
    max_round_steps=16,
    handover_updates=200,
)
BOX, DISCRETE = spaces.Box(10, 30, (1,)), spaces.Discrete(3)
VECTOR = spaces.Box(-np.inf, np.inf, (1,))
# Of LineEnv: random actions return about -21, the best policy -3, and one that oscillates at the goal -7
SOLVED_RETURN = -8


class LineEnv(gym.Env):
    """Move to position 0 of -3 to 3 within 10 steps. Vector observations are far from standard units."""

    def __init__(self, action_space=DISCRETE, observation_space=VECTOR):
        self.action_space, self.observation_space = action_space, observation_space
        self.n_masked_actions = 0

    def observe(self):
        position, space = self.position, self.observation_space
        if isinstance(space, spaces.Discrete):
            return round(position) + 3
        if isinstance(space, spaces.Dict):
            return {"position": np.array([position / 1000], np.float32), "is_odd": self.step_count % 2}
        if space.dtype == np.uint8:
            return (255 * (np.arange(7) == round(position) + 3)).astype(np.uint8)[None].repeat(7, 0)[..., None]
        return np.array([5000 + 100 * position], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = float(self.np_random.choice([-3, 3])), 0
        return self.observe(), {}

    def action_masks(self):
        return np.array([self.position > -3, True, self.position < 3])

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            move = (action[0] - 20) / 10
        elif isinstance(self.action_space, spaces.Discrete):
            self.n_masked_actions += not self.action_masks()[action]
            move = action - 1
        else:
            move = min(action[0], 1) - min(action[1], 1)
        self.position, self.step_count = float(np.clip(self.position + move, -3, 3)), self.step_count + 1
        return self.observe(), -abs(self.position), False, self.step_count == 10, {}


def make_line(action_space=DISCRETE, observation_space=VECTOR, n_envs=2):
    return make_vec_env(lambda: LineEnv(action_space, observation_space), n_envs, seed=0)


def make_agent(algorithm, venv, **kwargs):
    is_off_policy = issubclass(algorithm, OffPolicyAlgorithm)
    sizes = dict(buffer_size=1000, batch_size=32) if is_off_policy else {} if algorithm is A2C else dict(n_steps=32)
    policy_kwargs = {"net_arch": [32, 32]} | ({"n_quantiles": 5} if algorithm in (QRDQN, TQC) else {})
    policy = "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(policy, venv, seed=0, policy_kwargs=policy_kwargs | kwargs.pop("policy_kwargs", {}), **sizes | kwargs)


def make_callback(**options):
    return ImaginationCallback(**SMALL | options)


def evaluate(agent):
    evaluate_agent = evaluate_masked_policy if isinstance(agent, MaskablePPO) else evaluate_policy
    return evaluate_agent(agent, agent.get_env(), 6)[0]


@pytest.mark.parametrize(
    "algorithm, action_space",
    [(algorithm, BOX) for algorithm in (PPO, TRPO, SAC, TQC, CrossQ, TD3, DDPG)]
    + [(algorithm, DISCRETE) for algorithm in (A2C, MaskablePPO, DQN, QRDQN)],
)
def test_each_algorithm_learns_with_its_own_updates_suspended(algorithm, action_space):
    agent = make_agent(algorithm, make_line(action_space)).learn(308, make_callback())
    assert 308 <= agent.num_timesteps == len(agent.imagination.store) <= 312
    assert agent._n_updates == 0 and sum(agent.env.env_method("get_total_steps")) == agent.num_timesteps
    assert evaluate(agent) > SOLVED_RETURN
    if algorithm is MaskablePPO:
        assert agent.env.get_attr("n_masked_actions") == [0, 0]


UNSORTED_DICT = spaces.Dict([("position", VECTOR), ("is_odd", spaces.Discrete(2))])
ENV_FACTORIES = {
    "multi-discrete actions": lambda: make_line(spaces.MultiDiscrete([2, 3])),
    "multi-binary actions": lambda: make_line(spaces.MultiBinary(2)),
    "discrete observations": lambda: make_line(BOX, spaces.Discrete(7)),
    "dict observations": lambda: make_line(DISCRETE, UNSORTED_DICT, n_envs=1),
    "normalized dict": lambda: VecNormalize(make_line(BOX, UNSORTED_DICT), norm_obs_keys=["position"]),
    "normalized frame stack": lambda: VecFrameStack(VecNormalize(make_line(n_envs=4)), 2),
}


@pytest.mark.parametrize("name", ENV_FACTORIES)
def test_each_space_and_wrapper_is_learned(name):
    assert evaluate(make_agent(PPO, ENV_FACTORIES[name]()).learn(280, make_callback())) > SOLVED_RETURN


def test_a_custom_extractor_is_trained():
    policy_kwargs = dict(features_extractor_class=PlainExtractor, features_extractor_kwargs=dict(net_arch=[16]))
    agent = make_agent(PPO, VecNormalize(make_line(BOX)), policy_kwargs=policy_kwargs).learn(400, make_callback())
    assert evaluate(agent) > SOLVED_RETURN


@pytest.mark.parametrize("order", [1, -1])
def test_images_go_through_a_pretrained_encoder_in_either_order(order):
    model_kwargs = dict(conv_arch=[], net_arch=[16], latent_dim=4)
    pretraining = PretrainCallback("predictive", n_steps=300, n_updates=100, model_kwargs=model_kwargs)
    venv = make_line(DISCRETE, spaces.Box(0, 255, (7, 7, 1), np.uint8))
    callbacks = [pretraining, make_callback()][::order]
    assert evaluate(make_agent(PPO, venv).learn(300, callbacks)) > SOLVED_RETURN


@pytest.mark.parametrize("algorithm, action_space", [(PPO, BOX), (SAC, BOX), (CrossQ, BOX), (TD3, BOX), (QRDQN, DISCRETE)])
def test_the_algorithm_takes_over_with_the_policy_and_a_fitted_critic(algorithm, action_space):
    venv = VecNormalize(make_line(action_space))
    agent = make_agent(algorithm, venv, gamma=0.5).learn(448, make_callback(max_steps=320, handover_updates=700))
    assert agent._n_updates > 0 and "max_steps=320" in agent.imagination.stop_reason
    assert len(agent.imagination.store) < 340
    assert evaluate(agent) > SOLVED_RETURN
    agent.policy.set_training_mode(False)
    observations = th.as_tensor(venv.normalize_obs(np.array([[5000], [5300]], np.float32)), device=agent.device)
    values = create_adapter(agent, "test").compute_values(observations).detach().cpu().numpy()
    states = agent.imagination.dynamics.standardize(th.tensor([[5000.0], [5300.0]], device=agent.device))
    expected = agent.imagination.actor_critic.critic(states).cpu()
    assert expected[0] - expected[1] > 1
    np.testing.assert_allclose(venv.unnormalize_reward(values), expected, atol=0.8)


class SparseLineEnv(gym.Env):
    """The only reward is for ending 20 steps at least ``distance`` from the start, which random actions seldom do."""

    observation_space, action_space = VECTOR, spaces.Box(-1, 1, (1,))

    def __init__(self, distance, action_cost=0.0):
        self.distance, self.action_cost = distance, action_cost

    def reset(self, *, seed=None, options=None):
        self.position, self.step_count = np.zeros(1, np.float32), 0
        return self.position, {}

    def step(self, action):
        self.position, self.step_count = self.position + action, self.step_count + 1
        reward = float(abs(self.position[0]) >= self.distance) - self.action_cost * float(action[0]) ** 2
        return self.position, reward, False, self.step_count == 20, {}


@pytest.mark.parametrize("action_cost", [0.0, 0.01])
def test_a_sparse_reward_is_found_by_seeking_disagreement(action_cost):
    agent = make_agent(PPO, make_vec_env(lambda: SparseLineEnv(14, action_cost), 2)).learn(440, make_callback())
    assert agent.imagination.store.rewards[:200].max() <= 0
    assert agent.imagination.store.rewards.max() > 0.9 and not agent.imagination.is_exploring
    assert action_cost or evaluate(agent) >= 3


def test_reward_free_exploration_covers_more_states_than_random_actions_and_ignores_the_reward():
    def create_env():
        return gym.wrappers.TransformReward(env := SparseLineEnv(99), lambda _: -abs(float(env.position[0])))

    agent = make_agent(PPO, make_vec_env(create_env, 2)).learn(440, make_callback(reward_free=True))
    assert agent.imagination.store.rewards[200:].mean() < 1.5 * agent.imagination.store.rewards[:200].mean()
    agent.learn(100, make_callback(reward_free=False), reset_num_timesteps=False)
    assert not agent.imagination.is_exploring


@pytest.mark.parametrize("reward", [lambda action: action, np.square, lambda action: -((action - 0.5) ** 2)])
def test_a_reward_for_the_action_is_not_taken_for_a_cost(reward):
    data = collect_transitions(make_vec_env(lambda: SparseLineEnv(99)), 200, seed=0)
    data.rewards[:] = reward(data.actions[:, 0])
    assert compute_novelty_weight(data) == 0


@pytest.mark.parametrize("action_cost", [0.0, 0.1])
def test_the_novelty_weight_fades_as_rewards_appear(action_cost):
    data = collect_transitions(make_vec_env(lambda: SparseLineEnv(99, action_cost)), 400, seed=0)
    weights = [compute_novelty_weight(data)]
    for step in (-3, -2, -1):
        data.rewards[step] += 1
        weights.append(compute_novelty_weight(data))
    assert weights == pytest.approx([1, 2 / 3, 1 / 3, 0])


def test_an_env_without_any_signal_is_handed_over_and_the_log_says_why(capsys, monkeypatch):
    monkeypatch.setattr("sb3_lwm.sb3.callbacks.imagination._MAX_UNINFORMATIVE_STEPS", 50)
    agent = make_agent(PPO, make_vec_env(lambda: SparseLineEnv(99), 2), verbose=1).learn(300, make_callback(warmup_steps=100))
    assert agent._n_updates > 0 and "no difference in reward" in capsys.readouterr().out


class GambleEnv(gym.Env):
    """Action 1 returns 1 in three of four episodes, and otherwise -9. Action 0 returns 0."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        state = int(self.np_random.choice([2, 2, 2, 3])) if action else 1
        return state, {1: 0.0, 2: 1.0, 3: -9.0}[state], True, False, {}


def test_a_discrete_action_is_chosen_by_its_mean_return_not_by_its_usual_one():
    agent = make_agent(PPO, make_vec_env(GambleEnv, 2, seed=0)).learn(240, make_callback())
    assert agent.predict(0, deterministic=True)[0] == 0


def test_stored_transitions_do_not_count_as_steps_without_progress():
    transitions = collect_transitions(make_line(n_envs=16), 16_000, seed=0)
    agent = make_agent(PPO, make_line()).learn(130, make_callback(transitions=transitions, update_ratio=0.05))
    assert agent.imagination.stop_reason is None


def test_states_outside_the_data_are_penalized_but_no_value_leaves_the_possible_range():
    trainer = make_agent(PPO, make_line(BOX)).learn(200, make_callback()).imagination
    task, states = trainer._create_task(0.99), trainer.sample_states(256).view(4, 64, 1)
    actions = th.zeros_like(states)
    inside, outside = (task.compute_penalties(states + offset, actions).mean() for offset in (0, 3000))
    assert 0 <= 5 * inside < outside
    # LineEnv's rewards range from -3 to 0
    assert task.clip_values(th.tensor([-1000.0, -5, 7])).tolist() == pytest.approx([-300, -5, 0], abs=0.01)


@pytest.mark.parametrize(
    "recent_reward, terminates, is_shortened",
    [(1, False, True), (3, False, False), (1, True, False), (np.resize([-1, 3], 500), False, False)],
)
def test_the_horizon_shrinks_only_for_a_policy_that_gives_up_reward_to_survive(recent_reward, terminates, is_shortened):
    data = collect_transitions(make_line(BOX, n_envs=1), 1000, seed=0)
    data.rewards[:500], data.rewards[500:], data.terminated[9 : None if terminates else 500 : 10] = 2, recent_reward, True
    trainer = make_agent(PPO, make_line(BOX)).learn(2, make_callback(transitions=data, update_ratio=0.01)).imagination
    assert (trainer._create_task(0.99).gamma < 0.99) == is_shortened


def test_rollouts_continue_in_proportion_to_their_survival_probability():
    actor_critic = make_agent(PPO, make_line(BOX)).learn(200, make_callback(update_ratio=0.01)).imagination.actor_critic
    survival = th.tensor([0.0, 0.5, 1.0]).repeat_interleave(2000)
    weights = th.stack([th.ones(6000), 0.9 * survival])
    actor_critic._last_rollouts = Rollouts(th.ones(2, 6000, 1), weights, weights)
    fractions = actor_critic._continue_rollouts(th.zeros(6000, 1), gamma=0.9).view(3, -1).mean(dim=1)
    np.testing.assert_allclose(fractions, actor_critic.config.continuation_probability * np.array([0, 0.5, 1]), atol=0.04)


def test_the_policy_moves_toward_the_actor_by_the_averaging_rate():
    callback = make_callback(warmup_steps=20, averaging_rate=0.25, update_ratio=0.01)
    bias = make_agent(PPO, make_line()).learn(100, callback).policy.action_net.bias
    previous, actor_bias = bias.detach().clone(), callback.link.network.layers[-1].bias
    actor_bias.data += 8
    callback.link.write_actor()
    th.testing.assert_close(bias, 0.75 * previous + 0.25 * actor_bias)


class ThrottleEnv(gym.Env):
    """The reward is the first action, and the second action has no effect."""

    observation_space, action_space = VECTOR, spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), float(action[0]), False, False, {}


def test_the_action_cost_restrains_only_an_action_that_gains_nothing():
    agent = make_agent(PPO, make_vec_env(ThrottleEnv, 2, seed=0)).learn(330, make_callback(target_power=0.1))
    useful, useless = agent.predict(np.array([0.5]), deterministic=True)[0]
    assert useful > 0.85 and abs(useless) < 0.15


@pytest.mark.parametrize("explained_variance, expected_step", [(0.9, 18_000), (0.1, 5000)])
def test_a_stalled_return_stops_imagination_and_sooner_with_a_poor_model(explained_variance, expected_step):
    progress = Progress(explained_variance=explained_variance)
    for step in range(100, 30_000, 100):
        progress.add_episode(min((step - 1) // 1000, 2), step)
        if progress.get_stop_reason():
            break
    assert step == expected_step


def test_a_checkpoint_resumes_with_its_data_model_and_optimizers(tmp_path):
    agent = make_agent(SAC, make_line(BOX)).learn(300, [make_callback(), CheckpointCallback(150, tmp_path)])
    loaded = SAC.load(tmp_path / "rl_model_300_steps.zip", make_line(BOX, n_envs=1))
    assert "train" not in vars(loaded)
    loaded.learn(1, make_callback())
    before, after = agent.imagination, loaded.imagination
    np.testing.assert_array_equal(after.store.rewards[:-1], before.store.rewards)
    np.testing.assert_equal(after.learner.state_dict(), before.learner.state_dict())
    np.testing.assert_equal(after.actor_critic.get_arrays(), before.actor_critic.get_arrays())
    assert evaluate(loaded.learn(20, make_callback())) > SOLVED_RETURN
    with pytest.raises(ValueError, match=r"cannot change.*transition_arch"):
        loaded.learn(1, make_callback(model_kwargs={"transition_arch": [8]}))


def test_stored_transitions_replace_the_warmup(tmp_path):
    collect_transitions(make_line(), 300, seed=0).save(tmp_path / "data.lwm")
    agent = make_agent(PPO, make_line()).learn(80, make_callback(transitions=tmp_path / "data.lwm"))
    assert evaluate(agent) > SOLVED_RETURN


class InterruptCallback(BaseCallback):
    def _on_step(self):
        if self.n_calls == 5:
            raise KeyboardInterrupt
        return True


def test_an_interrupted_agent_saves_and_trains_on_without_the_callback(tmp_path):
    agent = make_agent(PPO, make_line())
    with pytest.raises(KeyboardInterrupt):
        agent.learn(300, [make_callback(), InterruptCallback()])
    agent.save(tmp_path / "agent")
    assert PPO.load(tmp_path / "agent", make_line()).learn(64)._n_updates > 0
    assert agent.learn(64)._n_updates > 0


def test_a_trained_policy_is_the_starting_point():
    agent = make_agent(PPO, make_line(BOX))
    agent.set_parameters(make_agent(PPO, make_line(BOX)).learn(308, make_callback()).get_parameters())
    assert evaluate(agent.learn(200, make_callback(learning_rate=1e-9, update_ratio=0.1))) > SOLVED_RETURN


def test_the_trained_policy_loads_without_the_package(tmp_path):
    agent = make_agent(PPO, make_line(BOX)).learn(210, [make_callback(), CuriosityCallback()])
    agent.policy.save(tmp_path / "policy")
    code = f"""
import sys; from stable_baselines3.ppo import MlpPolicy
print(MlpPolicy.load({str(tmp_path / "policy")!r}).predict([5100.0], deterministic=True)[0][0], "sb3_lwm" in sys.modules)"""
    action, is_imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert is_imported == "False" and float(action) == pytest.approx(agent.predict([5100.0], deterministic=True)[0][0])


@pytest.mark.parametrize(
    "make_unsupported_agent, message",
    [
        (lambda: RecurrentPPO("MlpLstmPolicy", make_line()), "feed-forward policy"),
        (lambda: ARS("LinearPolicy", make_line(n_envs=1)), "does not work with ARS"),
        (lambda: PPO("MlpPolicy", "LwmMaze-8x8-v0"), "Add PretrainCallback"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(make_unsupported_agent, message):
    agent = make_unsupported_agent()
    with pytest.raises((ValueError, TypeError), match=message):
        agent.learn(100, ImaginationCallback())
    assert agent.num_timesteps == 0


def test_the_zoo_tunes_the_callback(tmp_path):
    search = {"sb3_lwm.SearchSpace": {"imagination.update_ratio": [0.05]}}
    entry = zoo.create_entry({"sb3_lwm.ImaginationCallback": SMALL | {"warmup_steps": 32}}, search)
    study = ["--storage", tmp_path / "study.log", "--study-name", "study"]
    zoo.train(tmp_path, entry, *study, "--optimize", "--n-trials", 1, "--n-evaluations", 1, "--no-optim-plots")
    trainer = PPO.load(zoo.train(tmp_path, entry, *study, "--trial-id", 0) / "CartPole-v1.zip").imagination
    assert trainer.config.update_ratio == 0.05 and trainer.n_fitted_steps >= 32


def test_lambda_returns_equal_values_worked_by_hand():
    returns = compute_lambda_returns(
        Backup(values=th.tensor([3.0, 4]), discounts=th.tensor([0.5, 0.25]), next_values=th.tensor([2.0, 8])), 0.5
    )
    assert returns.tolist() == [3 + 0.25 * (4 - 2), 4]


def finish_window(guard, returns, previous):
    """:return: the parameter after an update that adds 1 to it"""
    guard.n_steps += 1000
    guard.window_returns += returns
    return guard.limit_update(th.tensor([previous]), th.tensor([previous + 1])).item()


def test_the_guard_restores_the_accepted_actor_after_a_loss_and_lets_gains_through():
    guard = UpdateGuard(first_return=0.0, duration=10**9)
    assert finish_window(guard, [100] * 4, 0.0) == pytest.approx(0.02)
    assert finish_window(guard, [110] * 4, 5.0) == pytest.approx(5.04)
    # Slightly worse: neither accepted nor undone
    assert finish_window(guard, [95] * 4, 6.0) == pytest.approx(6.04)
    assert finish_window(guard, [50] * 4, 7.0) == 5
    assert finish_window(guard, [], 5.0) == pytest.approx(5.01)
    assert [finish_window(guard, [200] * 4, 0.0) for _ in range(8)][-1] == 1


def test_the_guard_ends_with_its_duration_or_where_imagination_gained_nothing():
    useless, stalled = UpdateGuard(first_return=0.0, duration=10**9), UpdateGuard(first_return=0.0, duration=2000)
    assert finish_window(useless, [-10, 10, -10, 12], 0.0) == 1 and not useless.is_active
    assert finish_window(stalled, [], 0.0) < 0.1 and finish_window(stalled, [], 0.0) == 1 and not stalled.is_active


@pytest.mark.parametrize("algorithm", [PPO, TD3])
def test_a_destructive_algorithm_keeps_the_policy_also_after_loading(algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_lwm.imagination.guard._WINDOW_STEPS", 100)
    monkeypatch.setattr("sb3_lwm.imagination.progress._WINDOW_STEPS", 40)
    options = dict(max_steps=320, handover_updates=10, guard_ratio=100)
    make_agent(algorithm, make_line(BOX), learning_rate=0.02).learn(520, make_callback(**options)).save(tmp_path / "agent")
    agent = algorithm.load(tmp_path / "agent", make_line(BOX))
    assert agent.imagination.guard.accepted is not None
    agent.learn(200, make_callback(**options), reset_num_timesteps=False)
    assert agent._n_updates > 0 and agent.imagination.guard.n_steps > 350 and evaluate(agent) > SOLVED_RETURN


def test_ending_a_training_that_never_started_leaves_the_callback_usable():
    agent, callback = make_agent(PPO, make_line()), make_callback()
    callback.init_callback(agent)
    callback.on_training_end()
    assert len(agent.learn(8, callback).imagination.store) == 8
