"""The grid model on envs other than the maze."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_lwm import collect_transitions, pretrain
from sb3_lwm.objectives.cell_codes import choose_codes


class GridEnv(gym.Env):
    """The first color is the agent, the second the floor, and the others are obstacles. There are no border walls."""

    action_space = spaces.Discrete(4)

    def __init__(self, colors, obstacle_fraction=0.4):
        self.colors, self.obstacle_fraction = np.asarray(colors), obstacle_fraction
        self.observation_space = spaces.Box(0, 255, (self.colors.shape[1], 6, 6), self.colors.dtype.type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        obstacles = self.np_random.integers(1, len(self.colors), size=(6, 6))
        self.cells = np.where(self.np_random.random((6, 6)) < self.obstacle_fraction, obstacles, 1)
        self.position, self.step_count = tuple(self.np_random.integers(6, size=2)), 0
        self.cells[self.position] = 0
        return self.colors[self.cells].transpose(2, 0, 1), {}

    def step(self, action):
        destination = tuple(np.add(self.position, [(0, 1), (1, 0), (0, -1), (-1, 0)][action]).clip(0, 5))
        if self.cells[destination] == 1:
            self.cells[self.position], self.cells[destination], self.position = 1, 0, destination
        self.step_count += 1
        return self.colors[self.cells].transpose(2, 0, 1), 0.0, False, self.step_count == 3, {}


def create_palette(n_cell_types, n_channels=3, seed=0):
    packed_colors = np.random.default_rng(seed).choice(256**n_channels, n_cell_types, replace=False)
    return (packed_colors[:, None] >> 8 * np.arange(n_channels)).astype(np.uint8)


def pretrain_grid_model(env, n_steps=200, n_updates=1, **options):
    return pretrain(collect_transitions(env, n_steps, seed=0), "grid", n_updates=n_updates, seed=0, **options)


def encode_colors(model, colors):
    return model.encode(np.tile(colors[..., None, None], (6, 6)))[..., 0, 0]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 32), st.sampled_from([1, 3]), st.integers(0, 99))
def test_every_cell_type_gets_a_distinct_nonzero_code(n_cell_types, n_channels, seed):
    colors = create_palette(n_cell_types, n_channels, seed)
    codes = encode_colors(pretrain_grid_model(GridEnv(colors), model_kwargs={"latent_dim": n_cell_types.bit_length()}), colors)
    assert len(codes.unique(dim=0)) == n_cell_types
    assert codes.any(dim=1).all()


def test_rare_cell_type_gets_a_distinct_code():
    colors = create_palette(8)
    rare = collect_transitions(GridEnv(colors, obstacle_fraction=1), 2, seed=0)
    model = pretrain(collect_transitions(GridEnv(colors[:3]), 3000, seed=0) + rare, "grid", n_updates=1, seed=0)
    assert len(encode_colors(model, colors).unique(dim=0)) == 8


def test_move_flips_the_same_bit_on_every_cell_type():
    wall, agent_on_goal, agent, goal, floor = range(5)
    before = np.array([floor] * 9 + [wall] * 5 + [goal, goal, agent])
    after = np.array([agent] + [floor] * 8 + [wall] * 5 + [goal, agent_on_goal, floor])
    codes = choose_codes(5, 4, before, after)
    (bit,) = np.flatnonzero(codes[floor] != codes[agent])
    assert np.flatnonzero(codes[goal] != codes[agent_on_goal]).tolist() == [bit]
    assert codes[agent, bit] == codes[agent_on_goal, bit] != codes[wall, bit]


def test_moves_are_predicted_with_many_cell_types_and_at_the_border():
    env = GridEnv(create_palette(12))
    model, held_out = pretrain_grid_model(env, 6000, 2000), collect_transitions(env, 1000, seed=1)
    batch = held_out.get_batch(np.arange(len(held_out)), 1, model.device)
    is_wrong = model.next(model.encode(batch.observations[0]), batch.actions[0]) != model.encode(batch.next_observations[0])
    assert is_wrong.flatten(1).any(dim=1).sum() <= 10


def test_refitting_keeps_the_codes_unless_new_cell_types_collide():
    colors = create_palette(15)
    first = pretrain_grid_model(GridEnv(colors[:6]))
    reordered = pretrain_grid_model(GridEnv(colors[:6][::-1]), start_from=first)
    assert th.equal(encode_colors(reordered, colors[:6]), encode_colors(first, colors[:6]))
    assert len(encode_colors(pretrain_grid_model(GridEnv(colors), start_from=first), colors).unique(dim=0)) == 15


@pytest.mark.parametrize(
    ("colors", "message"),
    [
        (create_palette(16), "16 cell types, too many for 4 bits. Set latent_dim to 5"),
        (create_palette(33), r"up to 32 cell types.*\(3, 6, 6\)"),
        (np.float32([[255], [0], [100], [100.0001]]), "rounding error"),
    ],
)
def test_indistinguishable_cell_types_are_refused(colors, message):
    with pytest.raises(ValueError, match=message):
        pretrain_grid_model(GridEnv(colors))


@pytest.mark.parametrize("n_channels", [1, 3])
def test_cell_type_that_the_data_lacks_is_refused_until_the_model_is_refitted(n_channels):
    colors = create_palette(10, n_channels)
    model = copy.deepcopy(pretrain_grid_model(GridEnv(colors[:4])))
    for color in colors[4:]:
        with pytest.raises(ValueError, match="no code for the cell at row 0, column 0 of observation 1"):
            encode_colors(model, np.stack([colors[0], color]))
    assert len(encode_colors(pretrain_grid_model(GridEnv(colors[:5]), start_from=model), colors[:5]).unique(dim=0)) == 5


class SokobanGridEnv(GridEnv):
    """The agent pushes obstacles."""

    def step(self, action):
        move = [(0, 1), (1, 0), (0, -1), (-1, 0)][action]
        box, target = (tuple(np.add(self.position, np.multiply(move, distance)).clip(0, 5)) for distance in (1, 2))
        if self.cells[box] > 1 and self.cells[target] == 1:
            self.cells[target], self.cells[box] = self.cells[box], 1
        return super().step(action)


class SlipperyGridEnv(GridEnv):
    def step(self, action):
        return super().step(self.np_random.integers(4) if self.np_random.random() < 0.05 else action)


class RandomTerminationGridEnv(GridEnv):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.np_random.random() < 0.02, truncated, info


@pytest.mark.parametrize(
    ("env_class", "cause"),
    [(SokobanGridEnv, "3x3 neighborhood"), (SlipperyGridEnv, "3x3 neighborhood"), (RandomTerminationGridEnv, "changed cells")],
)
def test_env_that_the_model_cannot_represent_is_refused(env_class, cause):
    with pytest.raises(ValueError, match=f"cannot represent this env.*{cause}"):
        pretrain_grid_model(env_class(create_palette(3), obstacle_fraction=0.05), 1000)
