import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import ClockEnv

from sb3_lwm import WorldModel, collect_transitions
from sb3_lwm.analysis import metrics
from sb3_lwm.analysis.maze_layout import compute_maze_layout


@pytest.fixture
def data():
    return collect_transitions(ClockEnv(lengths=(12,)), 24, seed=0)


def create_linear_model(data, gain, step):
    """The encoder multiplies by ``gain``, and the transition model adds ``step`` to the step counter."""
    model = WorldModel(data.observation_space, data.action_space, latent_dim=3, net_arch=[], transition_arch=[])
    for parameter in model.requires_grad_(False).parameters():
        parameter.zero_()
    model.encoder.network.head[0].weight.copy_(gain * th.eye(3))
    model.dynamics.translation[0].bias[2] = step
    return model


def test_exact_model_ranks_first_and_probe_recovers_state(data):
    rng = np.random.default_rng(0)
    results = metrics.evaluate_model(
        create_linear_model(data, 1, 1), data, np.column_stack([np.arange(24) % 12, rng.normal(size=24)])
    )
    assert [results[f"{name} at {horizon}"] for name in ("hits@1", "mrr") for horizon in (1, 5, 10)] == [1] * 6
    assert results["probe rmse of state 0"] < 1e-6 and results["probe rmse of state 1"] > 0.5
    assert (results["done accuracy on ending steps"], results["done accuracy on other steps"]) == (0, 1)
    assert results["reward rmse"] == pytest.approx(data.rewards.mean() ** 0.5)


def test_collapsed_model_ranks_last(data):
    results = metrics.evaluate_model(create_linear_model(data, 0, 0), data)
    assert (results["hits@1 at 1"], results["mrr at 1"], results["effective rank"]) == (0, pytest.approx(1 / 24), 0)


def test_effective_rank_counts_directions_of_equal_variance():
    assert metrics.compute_effective_rank(th.cat([th.eye(5)[:3], -th.eye(5)[:3]]) + 7) == pytest.approx(3)


def test_coordinate_latents_correlate_with_path_lengths():
    env, walls = gym.make("LwmMaze-8x8-v0"), np.ones((8, 8), dtype=bool)
    walls[1, 1:-1] = False
    observation, _ = env.reset(options={"walls": walls, "goal": (1, 1), "start": (1, 2)})
    model = WorldModel(env.observation_space, env.action_space, latent_dim=1, conv_arch=[], net_arch=[]).requires_grad_(False)
    model.encoder.network.head[0].bias.zero_()
    model.encoder.network.head[0].weight.copy_(th.arange(8.0).repeat(8).repeat_interleave(3))
    layout = compute_maze_layout(model, observation)
    assert layout.rank_correlation == pytest.approx(1) and layout.goal_distances.tolist() == [0, 1, 2, 3, 4, 5]
