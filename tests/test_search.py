"""The planners on exact models, against dynamic programming."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import make_agent
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from torch import nn

from sb3_lwm import LatentPlanner, WorldModel
from sb3_lwm.models.dynamics import Dynamics, Prediction
from sb3_lwm.planning import MPPI, GraphSearch


class TabularDynamics(Dynamics):
    """An MDP whose latent is the state's index."""

    has_discrete_latents = True

    def __init__(self, successors, rewards, terminations):
        super().__init__()
        self.register_buffer("next_states", th.tensor(successors))
        self.register_buffer("termination_logits", th.tensor(terminations).logit().float())
        self.rewards = nn.Parameter(th.tensor(rewards).float())
        self.call_count = 0

    def forward(self, latents, actions):
        self.call_count += 1
        index = latents[:, 0].long(), actions.argmax(dim=1)
        return Prediction(self.next_states[index][:, None].float(), self.rewards[index], self.termination_logits[index])


class FunctionDynamics(Dynamics):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, latents, actions):
        next_latents, rewards, terminated = self.function(latents, actions)
        return Prediction(next_latents, rewards, th.where(terminated, 30.0, -30.0))


def create_model(dynamics, action_space):
    model = WorldModel(spaces.Box(-9, 9, (1,)), action_space, latent_dim=1, net_arch=[], transition_arch=[], reward_arch=[])
    model.dynamics = dynamics
    return model


def create_search(mdp, horizon_values=None, **options):
    value_function = None
    if horizon_values is not None:
        value_function = TabularValues(horizon_values)
    return GraphSearch(create_model(TabularDynamics(*mdp), spaces.Discrete(mdp[0].shape[1])), value_function, **options)


class TabularValues(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("values", th.tensor(values).float())

    def forward(self, latents):
        return self.values[latents[:, 0].long()]


def to_latents(states):
    return th.tensor(states, dtype=th.float32)[:, None]


def solve_mdp(mdp, gamma, horizon, values):
    successors, rewards, terminations = mdp
    for _ in range(horizon):
        action_values = rewards + gamma * (1 - terminations) * values[successors]
        values = action_values.max(axis=1)
    return action_values


@st.composite
def generate_mdps(draw, termination_choices=((0.0,), (0.0, 0.0, 1.0), (0.0, 0.3, 0.97, 1.0))):
    rng, shape = np.random.default_rng(draw(st.integers(0, 2**32))), (draw(st.integers(1, 24)), draw(st.integers(1, 4)))
    rewards = rng.uniform(-1, 1, shape) + draw(st.sampled_from([-10, -1, 0, 1, 10]))
    return rng.integers(shape[0], size=shape), rewards, rng.choice(draw(st.sampled_from(termination_choices)), shape)


GAMMAS, DEPTHS = st.sampled_from([0.0, 0.5, 0.97, 1.0]), st.integers(1, 9)
deterministic_settings = settings(max_examples=40, deadline=None, derandomize=True)


@deterministic_settings
@given(generate_mdps(), GAMMAS, DEPTHS, st.booleans())
def test_unpruned_search_equals_dynamic_programming(mdp, gamma, depth, has_value_function):
    states = np.arange(len(mdp[0]))
    horizon_values = np.sin(states) * 20 if has_value_function else None
    search = create_search(mdp, horizon_values, gamma=gamma, max_depth=depth)
    expected = solve_mdp(mdp, gamma, depth, horizon_values if has_value_function else np.zeros(len(states)))
    # The second batch is partly cached, has duplicates, and exceeds the roots of one search
    for batch in (states[:1], np.tile(states, 3)):
        np.testing.assert_allclose(search.action_values(to_latents(batch)), expected[batch], atol=1e-3)


@deterministic_settings
@given(generate_mdps(), GAMMAS, DEPTHS, st.integers(1, 6))
def test_pruned_search_depends_neither_on_the_batch_nor_on_earlier_calls(mdp, gamma, depth, width):
    latents, options = to_latents(range(len(mdp[0]))), dict(gamma=gamma, max_depth=depth, max_width=width)
    uncached, cached = create_search(mdp, **options), create_search(mdp, **options)
    uncached.model.dynamics.has_discrete_latents = False
    expected = uncached.action_values(latents)
    th.testing.assert_close(th.cat([cached.action_values(latent[None]) for latent in latents]), expected)


@deterministic_settings
@given(generate_mdps(termination_choices=[(0.0,)]), GAMMAS, DEPTHS, st.integers(1, 4), st.sampled_from([-20, 20]))
def test_reward_offset_shifts_all_pruned_action_values_equally(mdp, gamma, depth, width, offset):
    latents, options = to_latents(range(len(mdp[0]))), dict(gamma=gamma, max_depth=depth, max_width=width)
    original, shifted = (
        create_search((mdp[0], mdp[1] + reward_offset, mdp[2]), **options).action_values(latents)
        for reward_offset in (0, offset)
    )
    np.testing.assert_allclose(shifted - original, offset * sum(gamma**step for step in range(depth)), atol=1e-3)


@deterministic_settings
@given(generate_mdps(), GAMMAS, DEPTHS, st.integers(1, 3))
def test_pruned_search_does_not_overestimate_once_it_has_seen_the_worst_step(mdp, gamma, depth, width):
    # Two more actions in every state have the lowest reward, and the extreme discounts
    state_count = len(mdp[0])
    extras = np.tile(np.arange(state_count)[:, None], 2), np.full((state_count, 2), mdp[1].min()), [[0.0, 1.0]] * state_count
    mdp = tuple(np.c_[table, extra] for table, extra in zip(mdp, extras, strict=True))
    values = create_search(mdp, gamma=gamma, max_depth=depth, max_width=width).action_values(to_latents(range(state_count)))
    assert (values.numpy() <= solve_mdp(mdp, gamma, depth, np.zeros(state_count)) + 1e-3).all()


@pytest.mark.parametrize("step_reward, goal_reward", [(-1, 0), (-100, 0), (0, 1), (1, 100)])
def test_pruned_search_reaches_the_goal_on_a_shortest_path(step_reward, goal_reward):
    moves, goal = th.cat([th.eye(3), -th.eye(3)]), th.tensor([10.0, 0, 0])

    def step(latents, actions):
        distances = (latents + actions @ moves - goal).abs().sum(dim=1)
        return latents + actions @ moves, step_reward - 0.001 * distances + goal_reward * (distances == 0), distances == 0

    search = GraphSearch(create_model(FunctionDynamics(step), spaces.Discrete(6)), None, max_depth=16, max_width=16)
    position = th.zeros(1, 3)
    for _ in range(10):
        position += moves[search.plan(position)]
    assert th.equal(position[0], goal)


def test_large_latents_remain_distinct_states():
    def step(latents, actions):
        return latents + 1e9 * (1 + actions[:, 1:]), (latents[:, 0] == 2e9).float(), latents[:, 0] > 0

    search = GraphSearch(create_model(FunctionDynamics(step), spaces.Discrete(2)), None, gamma=1.0)
    assert search.action_values(th.zeros(1, 1)).tolist() == [[0, 1]]


def create_bandit(rewards):
    return np.array([[0, 0]]), np.array([rewards]), np.zeros((1, 2))


CHANGES = {
    "load_state_dict": lambda search: search.model.dynamics.load_state_dict(
        TabularDynamics(*create_bandit([0.0, 2])).state_dict()
    ),
    "write to data": lambda search: search.model.dynamics.rewards.data.neg_(),
    "replaced module": lambda search: setattr(search.model, "dynamics", TabularDynamics(*create_bandit([0.0, 2]))),
    "reward scale": lambda search: search.model.reward_scale.fill_(3),
    "value function": lambda search: search.value_function.values.add_(1),
    "gamma": lambda search: setattr(search, "gamma", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_cache_is_used_until_the_model_changes(change):
    search = create_search(create_bandit([1.0, 0]), [0.0], max_depth=3)
    before, call_count = search.action_values(th.zeros(1, 1)), search.model.dynamics.call_count
    assert th.equal(search.action_values(th.zeros(1, 1)), before) and search.model.dynamics.call_count == call_count
    CHANGES[change](search)
    expected = GraphSearch(search.model, search.value_function, search.gamma, 3).action_values(th.zeros(1, 1))
    assert th.equal(search.action_values(th.zeros(1, 1)), expected) and not th.equal(expected, before)


def test_search_with_a_cache_can_be_copied_and_follows_the_agents_weights(grid_model):
    latents = grid_model.encode(gym.make("LwmMaze-8x8-v0").reset(seed=0)[0][None])
    search = GraphSearch(grid_model, None)
    expected = search.action_values(latents)
    for duplicate in (copy.deepcopy(search), pickle.loads(pickle.dumps(search))):
        th.testing.assert_close(duplicate.action_values(latents), expected)
    agent = make_agent(PPO, gym.make("LwmMaze-8x8-v0"), {"world_model": grid_model})
    search = LatentPlanner(grid_model, agent, max_depth=20).method
    assert search.action_values(latents).max() < 2
    agent.policy.value_net.bias.data += 100
    assert search.action_values(latents).max() > 50


@pytest.mark.parametrize(
    "space, masks, expected",
    [
        (spaces.Discrete(3, start=5), [[1, 1, 1], [1, 1, 0]], [7, 6]),
        (spaces.MultiDiscrete([2, 3]), [[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]], [[0, 2], [1, 1]]),
        (spaces.MultiBinary(2), [[1, 0, 1, 1], [1, 1, 1, 0]], [[0, 1], [1, 0]]),
    ],
)
def test_search_takes_the_best_legal_action(space, masks, expected):
    def step(latents, actions):
        return (
            latents + actions @ (3.0 ** th.arange(actions.shape[1]))[:, None],
            actions @ th.arange(1.0, actions.shape[1] + 1),
            latents[:, 0] < -99,
        )

    planner = LatentPlanner(create_model(FunctionDynamics(step), space), max_depth=3, max_width=1)
    assert planner.predict(np.zeros((2, 1)), action_masks=np.array(masks))[0].tolist() == expected
    assert planner.predict(np.zeros(1), action_masks=np.array(masks[1]))[0].tolist() == expected[1]
    with pytest.raises(ValueError, match="allows no action in row 0"):
        planner.predict(np.zeros(1), action_masks=np.zeros_like(masks[0]))
    with pytest.raises(ValueError, match="action_masks must have the shape"):
        planner.predict(np.zeros((2, 1)), action_masks=np.array(masks[0]))


def create_mppi(space, **options):
    """The best scaled action equals the latent."""

    def step(latents, actions):
        return latents, -(actions - latents).square().sum(dim=1), latents[:, 0] > 99

    return MPPI(create_model(FunctionDynamics(step), space), None, **options)


@pytest.mark.parametrize(
    "space, expected",
    [
        (spaces.Box(np.float32([[-1, 10]]), np.float32([[7, 14]])), [[5, 13]]),
        (spaces.Box(np.float64([-1, 3]), np.float64([7, 3]), dtype=np.float64), [5, 3]),
        (spaces.Box(np.array([0, -4]), np.array([4, 0]), dtype=np.int64), [3, -1]),
    ],
)
def test_mppi_finds_the_optimum_within_asymmetric_bounds(space, expected):
    actions, _ = create_mppi(space, max_depth=1, max_width=256, n_iterations=6).plan(th.full((1, 1), 0.5), None, None)
    assert space.contains(actions[0])
    np.testing.assert_allclose(actions[0], expected, atol=0.1)


def test_mppi_depends_only_on_each_envs_latent_and_state():
    mppi, latents = create_mppi(spaces.Box(-1, 1, (2,)), max_depth=4), th.tensor([[0.5], [-0.3]])
    first, state = mppi.plan(latents, None, None)
    second, _ = mppi.plan(latents, state, np.array([True, False]))
    first_alone, state_alone = mppi.plan(latents[1:], None, None)
    np.testing.assert_allclose(
        [first[1], second[1]], [first_alone[0], mppi.plan(latents[1:], state_alone, None)[0][0]], atol=1e-4
    )
    np.testing.assert_allclose(second[0], first[0], atol=1e-4)
    assert not np.allclose(second[1], first[1], atol=1e-4)
    with pytest.raises(ValueError, match="state=None when the number of envs changes"):
        mppi.plan(latents[1:], state, None)


def test_mppi_returns_equal_the_discounted_sum_until_termination():
    def step(latents, actions):
        return latents + 1, latents[:, 0], latents[:, 0] == 2

    mppi = MPPI(create_model(FunctionDynamics(step), spaces.Box(-1, 1)), lambda z: 10 * z, gamma=0.5, max_depth=3, max_width=2)
    returns = mppi._compute_returns(th.tensor([[1.0], [3]]), th.zeros(2, 2, 3, 1))
    assert returns[:, 0].tolist() == pytest.approx([1 + 2 / 2, 3 + 4 / 2 + 5 / 4 + 60 / 8])


@pytest.mark.parametrize(
    "name, values",
    dict(
        temperature=(0.1, 10.0),
        seed=(0, 1),
        n_iterations=(1, 2),
        elite_fraction=(0.25, 1.0),
        min_std=(0.05, 2.0),
        noise_correlation=(0.0, 0.99),
    ).items(),
)
def test_mppi_options_have_an_effect_at_a_small_width(name, values):
    first, second = (
        create_mppi(spaces.Box(-1, 1), max_width=8, **{name: value}).plan(th.ones(1, 1), None, None) for value in values
    )
    assert not np.allclose(first[1].plans, second[1].plans)
    with pytest.raises(ValueError, match="max_width of at least 2"):
        create_mppi(spaces.Box(-1, 1), max_width=1)
