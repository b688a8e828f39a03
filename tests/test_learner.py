from dataclasses import replace

import gymnasium as gym
import pytest
import torch as th
from helpers import flatten_weights

from sb3_lwm import PretrainingError, collect_transitions
from sb3_lwm.common import serialization
from sb3_lwm.objectives import OptimizerConfig
from sb3_lwm.training.construction import resume_training
from sb3_lwm.training.learner import Learner


@pytest.fixture(scope="module")
def batch():
    return collect_transitions(gym.make("CartPole-v1"), 20, seed=0).get_batch(list(range(20)))


def create_learner(model, config=None):
    return Learner(*resume_training(model, "inverse"), config)


def test_state_dict_resumes_the_optimizer_exactly(cartpole_model, batch):
    learner = create_learner(cartpole_model)
    learner.update(batch)
    learner.store_objective()
    resumed = create_learner(learner.model)
    stored = serialization.Contents("test", {}, learner.state_dict()).to_bytes()
    resumed.load_state_dict(serialization.read_contents(stored, "test").arrays)
    assert resumed.update(batch) == learner.update(batch)
    assert th.equal(flatten_weights(resumed.model), flatten_weights(learner.model))


def test_config_sets_the_learning_rate_the_clip_and_the_weight_decay(cartpole_model, batch):
    # The clipped gradient is far below Adam's epsilon, so only the decay changes the weights
    learner = create_learner(cartpole_model, OptimizerConfig(max_grad_norm=1e-20, weight_decay=0.5))
    learner.set_learning_rate(0.2)
    parameter = next(learner.model.parameters())
    expected = 0.9 * parameter.detach()
    learner.update(batch)
    th.testing.assert_close(parameter.detach(), expected)


def test_non_finite_loss_raises_before_the_step(cartpole_model, batch):
    learner = create_learner(cartpole_model)
    with pytest.raises(PretrainingError, match="'reward_loss': nan"):
        learner.update(replace(batch, rewards=batch.rewards * th.nan))
    assert th.equal(flatten_weights(learner.model), flatten_weights(cartpole_model)) and not learner.state_dict()
