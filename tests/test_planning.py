import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CONTINUOUS_ALGORITHMS, make_agent
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import ImaginationVecEnv, LatentPlanner, collect_transitions, pretrain, to_real_agent
from sb3_lwm.envs import native_vec_env
from sb3_lwm.envs.maze import MazeSimulator
from sb3_lwm.envs.maze_maps import MOVES, compute_distances
from sb3_lwm.models.dynamics import Dynamics, LatentSpec
from sb3_lwm.models.grid import GridDynamics


class SliderEnv(gym.Env):
    """Push a point to the origin."""

    observation_space, action_space = spaces.Box(-2, 2, (1,)), spaces.Box(-0.5, 0.5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-2, 2, 1).astype(np.float32), 0
        return self.position, {}

    def step(self, action):
        self.position, self.step_count = (self.position + action).clip(-2, 2), self.step_count + 1
        return self.position, -abs(self.position.item()), False, self.step_count == 15, {}


@pytest.fixture(scope="module")
def slider():
    data = collect_transitions(SliderEnv(), 1500, seed=0)
    return pretrain(data, "predictive", n_updates=400, seed=0), data


def evaluate_on_slider(policy):
    return evaluate_policy(policy, make_vec_env(SliderEnv, 10, seed=1), 20)[0]


@pytest.mark.parametrize("size", [8, 16])
def test_planner_takes_shortest_paths_on_unseen_maps_of_any_size(grid_model, size):
    env, planner, successes = gym.make(f"LwmMaze-{size}x{size}-v0"), LatentPlanner(grid_model), []
    for seed in range(30):
        observation, _ = env.reset(seed=1000 + seed)
        maze = env.unwrapped.simulator
        for _ in range(compute_distances(maze.walls[0], *maze.goals[0])[tuple(maze.agents[0])]):
            observation, _, terminated, _, info = env.step(planner.predict(observation)[0])
            if terminated:
                break
        successes.append(info["is_success"])
    assert all(successes)


def test_grid_model_generalizes_to_denser_walls(grid_model):
    rng, mazes = np.random.default_rng(0), MazeSimulator(5000, 8)
    mazes.walls[:] = rng.random(mazes.walls.shape) < 0.5
    mazes.goals[:], mazes.agents[:] = 4, 4 + MOVES[rng.integers(8, size=5000)]
    for cells in (mazes.goals, mazes.agents):
        mazes.walls[np.arange(5000), cells[:, 0], cells[:, 1]] = False
    actions = rng.integers(8, size=5000)
    predicted = grid_model.predict(grid_model.encode(mazes.observe(np.arange(5000))), actions).latents
    assert th.equal(predicted, grid_model.encode(mazes.peek(actions)))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 7), st.integers(1, 5), st.floats(0, 0.5))
def test_grid_successors_equal_the_generic_implementation(n_bits, height, width, n_states, change_rate):
    th.manual_seed(0)
    dynamics, actions = (
        GridDynamics(LatentSpec((n_bits, height, width), is_binary=True), spaces.Discrete(3)).requires_grad_(False),
        th.eye(3),
    )
    # Some neighborhoods then flip bits, and others none
    dynamics.flip_head.bias.fill_(-0.2)
    shape = (n_states, n_bits, height, width)
    latents = ((th.rand(shape[1:]) < 0.5) ^ (th.rand(shape) < change_rate)).float()
    for actual, expected in zip(
        dynamics.predict_successors(latents, actions), Dynamics.predict_successors(dynamics, latents, actions), strict=True
    ):
        th.testing.assert_close(actual.float(), expected)


def test_batched_actions_equal_single_actions(grid_model):
    observations = make_vec_env("LwmMaze-8x8-v0", 40, seed=5).reset()
    singles = [LatentPlanner(grid_model).predict(observation)[0] for observation in observations]
    np.testing.assert_array_equal(LatentPlanner(grid_model).predict(observations)[0], singles)


def test_unreachable_goal_causes_one_search_and_no_collision(grid_model):
    walls = np.ones((28, 28), dtype=bool)
    walls[1:-1, 1:-4] = walls[1, -2] = False
    env, planner = gym.make("LwmMaze-28x28-v0"), LatentPlanner(grid_model)
    observation, _ = env.reset(options={"walls": walls, "goal": (1, 26), "start": (1, 1)})
    planner.predict(observation)
    forward_calls = []
    hook = grid_model.dynamics.flip_head.register_forward_hook(lambda *_: forward_calls.append(1))
    for _ in range(20):
        observation, _, terminated, _, _ = env.step(planner.predict(observation)[0])
        assert not terminated
    hook.remove()
    assert not forward_calls


def test_max_depth_bounds_the_planning_horizon(grid_model):
    walls = np.pad(np.zeros((6, 6), dtype=bool), 1, constant_values=True)
    observation, _ = gym.make("LwmMaze-8x8-v0").reset(options={"walls": walls, "goal": (1, 5), "start": (1, 1)})
    latents = grid_model.encode(observation[None])
    short_horizon_value, full_horizon_value = (
        LatentPlanner(grid_model, max_depth=depth).method.action_values(latents).max() for depth in (3, 4)
    )
    assert short_horizon_value < 0.1 and full_horizon_value == pytest.approx(0.97**3 - 0.03, abs=0.05)


def test_agent_learns_from_planned_action_values(grid_model, tmp_path):
    venv = native_vec_env(make_vec_env("LwmMaze-8x8-v0", 16, seed=0))
    options = dict(policy_kwargs={"net_arch": []}, learning_rate=0.01, gamma=0.9, gae_lambda=0.5, n_steps=8, batch_size=128)
    make_agent(PPO, venv, {"world_model": grid_model, "plan": True}, **options).learn(2500).save(tmp_path / "agent")
    assert evaluate_policy(PPO.load(tmp_path / "agent"), make_vec_env("LwmMaze-8x8-v0", 5, seed=1), 30)[0] > 0.9


def test_mppi_reaches_the_goal(slider):
    # The zero action scores -15, and the best policy -0.9
    assert evaluate_on_slider(LatentPlanner(slider[0], max_depth=5)) > -3


def test_imagined_policy_acts_on_env_observations_and_provides_terminal_values(slider, tmp_path):
    model, data = slider
    imagined = PPO("MlpPolicy", ImaginationVecEnv(model, data, horizon=8), 3e-3, 16, 256, gamma=0.8, seed=0).learn(40_000)
    agent = to_real_agent(imagined, model)
    agent.save(tmp_path / "agent")
    assert evaluate_on_slider(PPO.load(tmp_path / "agent")) > -4
    assert evaluate_on_slider(LatentPlanner(model, agent, max_depth=1)) > -4


def compute_expected_values(agent, latents):
    policy = agent.policy
    policy.set_training_mode(False)
    if isinstance(agent, OnPolicyAlgorithm):
        return policy.predict_values(latents)[:, 0]
    if isinstance(agent, (DQN, QRDQN)):
        return (policy.q_net(latents) if isinstance(agent, DQN) else policy.quantile_net(latents).mean(dim=1)).amax(dim=1)
    estimates = policy.critic(latents, policy._predict(latents, deterministic=True))
    return estimates.mean(dim=(1, 2)) if isinstance(agent, TQC) else th.stack(estimates).mean(dim=(0, 2))


@pytest.mark.parametrize("algorithm", [*CONTINUOUS_ALGORITHMS, PPO, A2C, TRPO, MaskablePPO, DQN, QRDQN])
def test_planner_gets_the_values_of_every_policy_family(algorithm, cartpole_model, pendulum_model):
    is_continuous = algorithm in CONTINUOUS_ALGORITHMS
    model = pendulum_model if is_continuous else cartpole_model
    observations = th.randn(5, *model.observation_space.shape, device=model.device)
    for options in [{}, {"use_sde": True}] if algorithm in (SAC, TQC, CrossQ) else [{}]:
        agent = make_agent(algorithm, extractor={"world_model": model}, **options)
        agent.policy.set_training_mode(True)
        values = LatentPlanner(model, agent).method.value_function(model.encode(observations))
        th.testing.assert_close(values, compute_expected_values(agent, observations))


@pytest.mark.parametrize("algorithm", [PPO, DQN, QRDQN, SAC, TQC])
def test_imagined_agent_converts_resumes_training_and_provides_values(algorithm, cartpole_model, pendulum_model):
    model, env_id = (pendulum_model, "Pendulum-v1") if algorithm in (SAC, TQC) else (cartpole_model, "CartPole-v1")
    data = collect_transitions(gym.make(env_id), 50, seed=0)
    imagined = make_agent(algorithm, ImaginationVecEnv(model, data, n_envs=2)).learn(64)
    agent, observations = to_real_agent(imagined, model), data.observations(data.sources)
    np.testing.assert_allclose(
        agent.predict(observations, deterministic=True)[0],
        imagined.predict(model.encode(observations).cpu().numpy(), deterministic=True)[0],
        atol=1e-5,
    )
    planner = LatentPlanner(model, agent, max_depth=3)
    assert model.action_space.contains(planner.predict(observations[0])[0])
    th.testing.assert_close(
        planner.method.value_function(model.encode(observations)).flatten(),
        compute_expected_values(imagined, model.encode(observations)),
    )
    agent.set_env(make_vec_env(env_id, 2))
    assert agent.learn(64).num_timesteps == 64


@pytest.mark.parametrize("uses_imagination", [False, True])
def test_values_learned_on_normalized_rewards_are_converted_to_env_units(uses_imagination, slider, tmp_path):
    model, data = slider
    venv = VecNormalize(
        ImaginationVecEnv(model, data, n_envs=1) if uses_imagination else make_vec_env(SliderEnv), norm_obs=False
    )
    agent = make_agent(PPO, venv, None if uses_imagination else {"world_model": model}).learn(64)
    (to_real_agent(agent, model) if uses_imagination else agent).save(tmp_path / "agent")
    agent, observations = PPO.load(tmp_path / "agent"), data.observations(data.sources[:5])
    expected = agent.policy.predict_values(th.as_tensor(observations, device=agent.device))[:, 0] * venv.ret_rms.var**0.5
    assert th.allclose(LatentPlanner(model, agent).method.value_function(model.encode(observations)), expected)


def test_imagination_matches_the_real_maze(grid_model, maze_data):
    step_indices = np.arange(300)
    imagination = ImaginationVecEnv(grid_model, maze_data, n_envs=len(step_indices), horizon=10**6)
    imagination.seed(0)
    imagination.reset()
    imagination._latents = grid_model.encode(maze_data.observations(maze_data.sources[step_indices]))
    latents, rewards, dones, _ = imagination.step(maze_data.actions[step_indices])
    np.testing.assert_allclose(rewards, maze_data.rewards[step_indices], atol=0.1)
    np.testing.assert_array_equal(dones, maze_data.terminated[step_indices])
    next_latents = grid_model.encode(maze_data.observations(maze_data.targets[step_indices])).flatten(1)
    assert th.equal(th.as_tensor(latents[~dones]), next_latents[~dones].cpu())


def test_invalid_arguments_raise_specific_errors(cartpole_model, pendulum_model, grid_model):
    with pytest.raises(ValueError, match="'resolution' has no effect"):
        LatentPlanner(grid_model, resolution=0.1)
    with pytest.raises(ValueError, match="action_masks needs discrete actions"):
        LatentPlanner(pendulum_model).predict(np.zeros(3), action_masks=np.ones(1))
    with pytest.raises(ValueError, match="Did you mean 'max_depth'"):
        LatentPlanner(cartpole_model, depth=3)
    with pytest.raises(ValueError, match="same world model"):
        LatentPlanner(cartpole_model, make_agent(PPO))
    with pytest.raises(ValueError, match="feed-forward"):
        LatentPlanner(cartpole_model, make_agent(RecurrentPPO, extractor={"world_model": cartpole_model}))
    with pytest.raises(ValueError, match="read the latents directly"):
        LatentPlanner(cartpole_model, make_agent(PPO, extractor={"world_model": cartpole_model, "frozen": False}))
    with pytest.raises(ValueError, match="ImaginationVecEnv"):
        to_real_agent(make_agent(PPO), cartpole_model)
