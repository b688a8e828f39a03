import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import create_noise_venv
from stable_baselines3 import DQN, PPO

from sb3_lwm import ExportablePolicy, ImaginationCallback, StandardizingExtractor


def test_bits_are_standardized_by_all_training_batches():
    bits = (th.rand(1000, 3) < th.tensor([0.9, 0.3, 0.0])).float()
    extractor = StandardizingExtractor(spaces.MultiBinary(3), std=2.0, epsilon=1e-6)
    for batch in bits.split([10, 900, 90]):
        extractor(batch)
    std, mean = th.std_mean(extractor.eval()(bits), dim=0, correction=0)
    assert th.allclose(mean, th.zeros(3), atol=1e-4) and th.allclose(std, th.tensor([2.0, 2.0, 0.0]), atol=1e-3)
    # A bit that was never set has a finite feature, and evaluation leaves the statistics as they are
    assert [extractor(th.ones(1, 3))[0, 2].item() for _ in range(2)] == pytest.approx([2000, 2000])


@pytest.mark.parametrize("algorithm, options", [(PPO, dict(n_steps=32)), (DQN, dict(learning_starts=8, buffer_size=100))])
@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(4), spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2, 3), np.int8)]
)
def test_an_agent_keeps_the_statistics_when_loaded_and_exported(algorithm, options, space, tmp_path):
    policy_kwargs = dict(features_extractor_class=StandardizingExtractor)
    agent = algorithm("MlpPolicy", create_noise_venv(space, spaces.Discrete(7)), policy_kwargs=policy_kwargs, **options)
    agent.learn(64).save(tmp_path / "agent")
    loaded, observations = algorithm.load(tmp_path / "agent"), np.array([space.sample() for _ in range(20)])
    program = th.export.export(ExportablePolicy(loaded), (th.tensor(observations),))
    assert program.state_dict["extractor.running_mean"].min() > 0
    expected = agent.predict(observations, deterministic=True)[0]
    assert program.module()(th.tensor(observations)).tolist() == expected.tolist()


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.Dict({"bits": spaces.MultiBinary(2)})])
def test_other_spaces_are_refused(space):
    with pytest.raises(ValueError, match="use VecNormalize"):
        StandardizingExtractor(space)


def test_imagination_refuses_statistics_that_would_change_after_the_hand_over():
    agent = PPO("MlpPolicy", "FrozenLake-v1", policy_kwargs=dict(features_extractor_class=StandardizingExtractor))
    with pytest.raises(ValueError, match="remove StandardizingExtractor"):
        agent.learn(10, ImaginationCallback())
