"""Planning and imagination stay within the rewards, latents and legal actions of the data."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import make_agent
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import ImaginationVecEnv, LatentPlanner, WorldModel, collect_transitions, pretrain
from sb3_lwm.envs.maze_maps import MOVES
from sb3_lwm.models.support import DataSupport


class JumpEnv(gym.Env):
    """Left, right, and a jump that is legal on cells 1 and 3. The shortest path has 3 steps."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.cell = self.step_count = 0
        return self.cell, {}

    def action_masks(self):
        return np.array([self.cell > 0, True, self.cell in (1, 3)])

    def step(self, action):
        assert self.action_masks()[action]
        self.cell, self.step_count = self.cell + (-1, 1, 2)[action], self.step_count + 1
        return self.cell, -1.0, self.cell == 5, self.step_count == 20, {}


class MaskedMaze(gym.Wrapper):
    def action_masks(self):
        cells = self.observation[2].nonzero()
        return self.observation[0][cells[0] + MOVES[:, 0], cells[1] + MOVES[:, 1]] == 0

    def reset(self, **kwargs):
        self.observation, info = super().reset(**kwargs)
        return self.observation, info

    def step(self, action):
        self.observation, *result = super().step(action)
        return self.observation, *result


@pytest.fixture(scope="module")
def jump_data():
    return collect_transitions(JumpEnv(), 1000, seed=0)


@pytest.fixture(scope="module")
def jump_model(jump_data):
    # Through its file format
    return pickle.loads(pickle.dumps(pretrain(jump_data, "predictive", n_updates=300, seed=0)))


@pytest.mark.parametrize("use_masking", [True, False])
def test_planner_takes_the_shortest_legal_path(jump_model, use_masking):
    planner = LatentPlanner(jump_model, max_depth=5)
    assert evaluate_policy(planner, make_vec_env(JumpEnv, 2), 2, use_masking=use_masking) == (-3, 0)


def test_search_excludes_illegal_actions_at_every_depth(jump_model):
    values = LatentPlanner(jump_model, max_depth=6, gamma=1.0).method.action_values(jump_model.encode(np.arange(5)))
    np.testing.assert_allclose(values.amax(dim=1), [-3, -2, -2, -1, -1], atol=0.1)
    assert values.isfinite().all() and values[0, 1] > values[0, [0, 2]].max()


def test_env_masks_override_predicted_masks(jump_model):
    planner = LatentPlanner(jump_model, max_depth=5)
    assert planner.predict(np.array([1, 1, 0]), action_masks=np.array([[1, 1, 1], [1, 1, 0], [0, 0, 1]]))[0].tolist() == [
        2,
        1,
        2,
    ]


def test_imagination_provides_the_masks_of_its_states(jump_model, jump_data, grid_model, maze_data):
    imagination = ImaginationVecEnv(jump_model, jump_data, n_envs=32)
    cells = th.cdist(th.as_tensor(imagination.reset()), jump_model.encode(np.arange(6)).cpu()).argmin(dim=1).numpy()
    np.testing.assert_array_equal(get_action_masks(imagination), np.c_[cells > 0, cells >= 0, np.isin(cells, [1, 3])])
    assert make_agent(MaskablePPO, ImaginationVecEnv(jump_model, jump_data, n_envs=1)).learn(32).num_timesteps == 32
    assert not is_masking_supported(ImaginationVecEnv(grid_model, maze_data))


def test_masked_maze_is_solved_at_another_size():
    data = collect_transitions(make_vec_env("LwmMaze-8x8-v0", 4, wrapper_class=MaskedMaze), 4000, seed=0)
    planner = LatentPlanner(pretrain(data, "grid", n_updates=300, seed=0))
    venv = make_vec_env("LwmMaze-16x16-v0", 2, seed=1, wrapper_class=MaskedMaze)
    assert min(evaluate_policy(planner, venv, 10, return_episode_rewards=True)[0]) > 0.5


@pytest.fixture(params=["cartpole", "pendulum"])
def diverging_model_and_data(request):
    """A model whose rewards and latents grow without bound, and its data."""
    model = copy.deepcopy(request.getfixturevalue(f"{request.param}_model"))
    for network, bias in ((model.dynamics.reward, 50), (model.dynamics.translation, 50), (model.dynamics.termination, -1e4)):
        network[-1].bias.data.fill_(bias)
    env_id = "CartPole-v1" if request.param == "cartpole" else "Pendulum-v1"
    return model, collect_transitions(make_vec_env(env_id, 2), 400, seed=0)


def compute_latent_limit(model, data):
    low, high = model.encode(data.observations(np.r_[data.sources, data.targets])).cpu().aminmax(dim=0)
    return high + 0.25 * (high - low) + 1e-4


@pytest.mark.parametrize("has_support", [True, False])
def test_imagined_rewards_and_latents_are_bounded_by_the_data(diverging_model_and_data, has_support):
    model, data = diverging_model_and_data
    if not has_support:
        model.dynamics.support = DataSupport()
    imagination = ImaginationVecEnv(model, data, n_envs=8)
    imagination.reset()
    for _ in range(3):
        latents, rewards, *_ = imagination.step(data.actions[:8])
        assert rewards.max() <= data.rewards.max() and (th.as_tensor(latents) <= compute_latent_limit(model, data)).all()


def test_planned_rewards_and_latents_are_bounded_by_the_data(diverging_model_and_data):
    model, data = diverging_model_and_data
    method, inputs = LatentPlanner(model, max_depth=3, max_width=4, gamma=1.0).method, []
    model.dynamics.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].cpu()))
    latents = model.encode(data.observations(data.sources[:2]))
    if isinstance(model.action_space, spaces.Box):
        returns = method._compute_returns(latents, latents.new_zeros(2, 4, 3, 1))
    else:
        returns = method.action_values(latents)
    assert returns.max().item() == pytest.approx(3 * data.rewards.max(), abs=1e-4)
    assert len(inputs) > 1 and (th.cat(inputs) <= compute_latent_limit(model, data)).all()


def test_no_termination_is_imagined_or_planned_if_the_data_has_none(pendulum_model):
    model, data = copy.deepcopy(pendulum_model), collect_transitions(gym.make("Pendulum-v1"), 20, seed=0)
    observations = data.observations(data.sources)
    expected = LatentPlanner(model).predict(observations)[0]
    model.dynamics.termination[-1].bias.data.fill_(50)
    np.testing.assert_array_equal(LatentPlanner(model).predict(observations)[0], expected)
    imagination = ImaginationVecEnv(model, data, horizon=10**9)
    imagination.reset()
    assert not imagination.step(np.zeros((64, 1)))[2].any()


def test_state_dict_replaces_the_support(pendulum_model):
    fitted, untrained = (
        copy.deepcopy(pendulum_model),
        WorldModel(pendulum_model.observation_space, pendulum_model.action_space, **pendulum_model.options),
    )
    fitted.load_state_dict(untrained.state_dict())
    untrained.load_state_dict(pendulum_model.state_dict())
    assert fitted.dynamics.support.reward_range is None
    assert untrained.dynamics.support.reward_range.tolist() == pendulum_model.dynamics.support.reward_range.tolist()


def test_other_vec_normalize_statistics_are_not_accepted_silently(cartpole_model):
    venv = VecNormalize(make_vec_env("CartPole-v1", 2))
    data = collect_transitions(venv, 100, seed=0)
    model, raw_venv = pretrain(data, n_updates=2, seed=0), make_vec_env("CartPole-v1")
    other_venv = VecNormalize(make_vec_env("CartPole-v1", 2))
    for other_data in (collect_transitions(raw_venv, 20), collect_transitions(other_venv, 100, seed=1)):
        with pytest.raises(ValueError, match="VecNormalize"):
            ImaginationVecEnv(model, other_data)
    for candidate, env in ((model, raw_venv), (model, other_venv), (cartpole_model, venv)):
        with pytest.raises(ValueError, match="VecNormalize"):
            LatentPlanner(candidate, env=env)
    with pytest.warns(UserWarning, match="Pass env="):
        LatentPlanner(model)
    new_venv = VecNormalize(make_vec_env("CartPole-v1"))
    LatentPlanner(model, env=new_venv)
    new_venv.reset()
    np.testing.assert_allclose(new_venv.normalize_obs(np.ones(4)), venv.normalize_obs(np.ones(4)))
