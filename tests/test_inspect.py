"""The verdict on a world model, and getting the model and its data out of an agent."""

import copy

import numpy as np
import pytest
import torch as th
import zoo
from helpers import ClockEnv, make_agent
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_lwm import ImaginationCallback, PretrainCallback, collect_transitions, get_world_model
from sb3_lwm.analysis.verdict import Verdict, evaluate_trust
from sb3_lwm.cli import main
from sb3_lwm.imagination.replay import Sequences
from sb3_lwm.sb3.agent_models import collect_agent_transitions

QUICK_OPTIONS = dict(warmup_steps=30, update_ratio=0.02)


def test_a_model_of_50_steps_is_not_trusted(tmp_path, capsys):
    main(f"pretrain --env Pendulum-v1 --objective ensemble --n-steps 50 --out {tmp_path}/m.lwm".split())
    main(f"inspect {tmp_path}/m.lwm --env Pendulum-v1 --n-steps 1600".split())
    assert "Do not trust" in capsys.readouterr().out and "Do not trust" in (tmp_path / "m.html").read_text()


def test_the_model_of_a_zoo_run_that_learns_pendulum_is_trusted(tmp_path, capsys):
    entry = dict(
        policy="MlpPolicy", n_timesteps=800, normalize=True, callback={"sb3_lwm.ImaginationCallback": {"update_ratio": 0.5}}
    )
    run = zoo.train(tmp_path, entry, "--eval-freq", -1, env="Pendulum-v1")
    main(["inspect", str(run), "--n-steps", "1600"])
    assert "Trust this model" in capsys.readouterr().out and (run / "report.html").read_text().count("<img") == 3
    with pytest.raises(SystemExit):
        main(["inspect", str(run / "Pendulum-v1.zip"), "--env", "Pendulum-v1", "--conf-file", str(tmp_path / "config.yml")])
    assert "lacks the VecNormalize statistics" in capsys.readouterr().err


@pytest.mark.parametrize(
    "states, returns, label",
    [
        (0.95, 0.95, "Trust"),
        (0.95, 0.85, "Use"),
        (0.95, None, "Use"),
        (0.3, 0.99, "Do not"),
        (0.99, -4.0, "Do not"),
        (None, 0.99, "Do not"),
        (0.99, np.nan, "Do not"),
    ],
)
def test_the_worse_fraction_decides_the_verdict(states, returns, label):
    assert str(Verdict(states, returns)).startswith(label)


def test_a_collapsed_encoder_is_not_trusted(pendulum_model):
    model = copy.deepcopy(pendulum_model)
    model.encoder.network.head[-1].weight.zero_()
    for scaling in model.encoder.scalings:
        scaling.bypass_weight = None
    assert evaluate_trust(model, collect_transitions(make_vec_env("Pendulum-v1"), 100, seed=0)).explained_states is None


def test_returns_are_weighted_by_the_probability_of_each_step():
    rollouts = Sequences(th.zeros(4, 1), th.tensor([[1.0], [2], [4]]), th.tensor([[1.0], [0.5], [0]]))
    assert rollouts.compute_returns(0.5).item() == 1 + 0.5 * 2 + 0.125 * 4


def test_an_agent_zip_is_inspected_under_its_own_policy(tmp_path, capsys):
    make_agent(DQN).learn(60, ImaginationCallback(**QUICK_OPTIONS)).save(tmp_path / "a.zip")
    main(f"inspect {tmp_path}/a.zip --env CartPole-v1 --n-steps 200".split())
    assert "this model" in capsys.readouterr().out and (tmp_path / "a.html").exists()


def test_get_world_model_returns_the_model_of_each_component(cartpole_model):
    imagining = make_agent(PPO).learn(40, ImaginationCallback(**QUICK_OPTIONS))
    assert get_world_model(imagining) is imagining.imagination.model
    callback = PretrainCallback(n_steps=20)
    assert get_world_model(make_agent(PPO).learn(32, callback)) is callback.world_model
    extracting = make_agent(PPO, extractor=dict(world_model=cartpole_model))
    assert get_world_model(extracting) is extracting.policy.features_extractor.world_model
    with pytest.raises(ValueError, match="PPO agent has no world model"):
        get_world_model(make_agent(PPO))


def test_agent_transitions_are_in_the_units_of_the_env():
    venv = VecFrameStack(VecNormalize(make_vec_env(ClockEnv, 2), clip_obs=1e6), 2)
    data = collect_agent_transitions(make_agent(PPO, venv).learn(40, ImaginationCallback(**QUICK_OPTIONS)), 30, seed=0)
    np.testing.assert_allclose(data.observations(data.targets)[:, -1], data.timesteps + 1, atol=1e-3)


def test_agent_transitions_hold_the_action_masks_that_the_model_predicts():
    agent = make_agent(MaskablePPO).learn(40, ImaginationCallback(**QUICK_OPTIONS))
    data = collect_agent_transitions(agent, 50, seed=0)
    assert get_world_model(agent).encode(data.observations(data.targets))[:, -2:].eq(1).all()


def test_tensorboard_gets_the_figures_and_the_run_is_unchanged(tmp_path):
    agents = [
        make_agent(PPO, tensorboard_log=directory).learn(140, ImaginationCallback(**QUICK_OPTIONS))
        for directory in (None, str(tmp_path))
    ]
    assert th.equal(*(agent.policy.action_net.weight for agent in agents))
    images = EventAccumulator(str(tmp_path / "PPO_1")).Reload().Tags()["images"]
    assert sorted(images) == ["imagination/returns", "imagination/rollout"]
