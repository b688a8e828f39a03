"""The ensemble dynamics learn a stochastic env's distribution, and serve planning and imagination."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from sb3_lwm import ImaginationVecEnv, LatentPlanner, WorldModel, collect_transitions, pretrain
from sb3_lwm.models.categorical import CategoricalFeatures


class StockEnv(gym.Env):
    """Action 1 adds a unit of stock. Demand is Gaussian, and the weather and an alarm are random. No reward is positive."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        alarm=spaces.Box(0, 1, (1,)), stock=spaces.Box(0, np.inf, (1,)), weather=spaces.Discrete(3)
    )

    def observe(self):
        alarm, weather = self.np_random.random() < 0.2, self.np_random.choice(3, p=[0.6, 0.3, 0.1])
        return {"alarm": np.array([alarm], np.float32), "stock": np.array([self.stock], np.float32), "weather": weather}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.uniform(0, 6)
        return self.observe(), {}

    def step(self, action):
        self.stock = max(self.stock + action - self.np_random.normal(0.5, 0.3), 0)
        return self.observe(), min(self.stock - 3, 0), self.np_random.random() < 0.02, False, {}


@pytest.fixture(scope="module")
def data():
    return collect_transitions(StockEnv(), 4000, seed=0)


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("ensemble") / "model.lwm"
    pretrain(data, "ensemble", n_updates=500, learning_rate=5e-3, model_kwargs={"transition_arch": [32]}, seed=0).save(path)
    return WorldModel.load(path)


def test_samples_follow_the_true_distribution(model):
    states, actions = th.tensor([[0, 3.0, 1, 0, 0]]).expand(4000, -1), th.tensor([[0, 1.0]]).expand(4000, -1)
    samples, _, termination_logits = model.dynamics.sample(states, actions)
    assert set(samples[:, [0, 2, 3, 4]].unique().tolist()) == {0, 1} and (samples[:, 2:].sum(dim=1) == 1).all()
    np.testing.assert_allclose(samples.mean(dim=0), [0.2, 3.5, 0.6, 0.3, 0.1], atol=0.06)
    assert samples[:, 1].std().item() == pytest.approx(0.3, abs=0.05)
    # Training repeats the terminations, and must correct for that
    assert termination_logits.sigmoid().mean().item() == pytest.approx(0.02, abs=0.012)


def test_states_and_rewards_keep_to_the_limits_of_the_env(model, data):
    states = th.tensor([[0, stock, 1, 0, 0] for stock in np.linspace(0, 100, 500, dtype=np.float32)])
    for action in th.eye(2):
        samples, rewards, _ = model.dynamics.sample(states, action.expand(500, -1))
        assert samples[:, 1].min() >= 0 and rewards.max() <= 0


def test_the_members_disagree_more_beyond_the_data(model):
    states = th.tensor([[0, 3.0, 1, 0, 0], [0, 100.0, 1, 0, 0]])
    inside, outside = model.dynamics.compute_disagreement(states, th.eye(2)[[1, 1]])
    assert outside > 10 * inside


def test_the_planner_and_the_imagination_env_take_the_model(model, data):
    observation = {"alarm": np.zeros(1, np.float32), "stock": np.ones(1, np.float32), "weather": 0}
    assert LatentPlanner(model, max_depth=3).predict(observation)[0] == 1
    venv = ImaginationVecEnv(model, data, n_envs=500)
    venv.reset()
    assert venv.step(np.ones(500, dtype=np.int64))[0][:, 0].mean() == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("n_noise_features, expected_variance", [(2, 2), (36, 4)])
def test_only_many_unpredictable_features_are_attenuated(n_noise_features, expected_variance):
    th.manual_seed(0)
    # The first feature follows the action, and the second is constant
    states, next_states = th.randn(2, 2000, 2 + n_noise_features)
    actions = th.randn(2000, 1) / 10
    next_states[:, 0] = states[:, 0] + actions[:, 0]
    states[:, 1] = next_states[:, 1] = 7
    space = spaces.Box(-np.inf, np.inf, states.shape[1:])
    dynamics = WorldModel(space, spaces.Box(-1, 1, (1,)), encoder="identity", dynamics="ensemble").dynamics
    dynamics.fit_statistics(states, actions, th.zeros(2000), th.zeros(2000, dtype=th.bool), next_states)
    variances = dynamics.standardize(states).var(dim=0)
    assert [variances[0].item(), variances[2:].sum().item()] == pytest.approx([1, expected_variance], rel=0.1)
    # The linear model still predicts the mean of the noise
    expected = F.pad(next_states[:, :2], (0, n_noise_features))
    assert (dynamics.predict_next(states, actions) - expected).abs().mean() < 0.2


def test_input_noise_does_not_flatten_the_dynamics_at_an_equilibrium():
    th.manual_seed(0)
    # Most of the data is near the equilibrium at 0, as under a good policy, and the rest makes the linear model poor
    states = th.cat([0.005 * th.randn(900, 1), th.randn(100, 1)])
    next_states, actions, zeros = (3 * states).tanh() / 2, th.zeros(1000, 1), th.zeros(1000)
    dynamics = WorldModel(
        *[spaces.Box(-9, 9, (1,))] * 2, encoder="identity", dynamics="ensemble", transition_arch=[32, 32]
    ).dynamics
    dynamics.fit_statistics(states, actions, zeros, zeros.bool(), next_states)
    optimizer = th.optim.Adam(dynamics.parameters(), 0.01)
    schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    for rows in th.randint(1000, (1000, 3, 64)):
        optimizer.zero_grad()
        columns = (column[rows] for column in (states, actions, zeros, zeros, next_states))
        dynamics.compute_losses(*columns, 0.0, None)["transition"].backward()
        optimizer.step()
        schedule.step()
    low, high = dynamics.predict_next(th.tensor([[-0.01], [0.01]]), actions[:2])[:, 0].tolist()
    # The true slope is 1.5. Noise that stayed at its limit would flatten it to 0.3.
    assert (high - low) / 0.02 > 0.7


def test_raw_images_are_refused():
    with pytest.raises(ValueError, match="up to 4,096 features"):
        WorldModel(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2), "identity", dynamics="ensemble")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_the_cross_entropy_is_that_of_each_group(sizes):
    features, logits = CategoricalFeatures(sizes), 0.5 * th.randn(5, sum(sizes))
    targets = features.select(th.randn(5, sum(sizes)), th.rand(5, sum(sizes)))
    expected = sum(
        (F.cross_entropy if part.shape[1] > 1 else F.binary_cross_entropy_with_logits)(part, target, reduction="sum")
        for part, target in zip(logits.split(sizes, dim=1), targets.split(sizes, dim=1), strict=True)
    )
    assert features.compute_cross_entropy(logits, targets).sum().item() == pytest.approx(expected.item(), rel=0.01)
