import subprocess
import sys

import gymnasium as gym
import optuna
import pytest
import torch as th
import zoo
from gymnasium.envs.registration import EnvSpec
from helpers import flatten_weights
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise

from sb3_lwm import PretrainCallback, SearchSpace, WorldModelExtractor
from sb3_lwm.zoo.config import create_env_from_config

LATENT_DIM = "pretrain.model_kwargs.latent_dim"
agents = []


class AgentCaptureCallback(BaseCallback):
    """Records each agent that starts to train, and stops its training early."""

    def _on_training_start(self):
        agents.append(self.model)

    def _on_step(self):
        return self.n_calls < 32


@pytest.fixture(autouse=True)
def _clear_agents():
    agents.clear()


def get_study_arguments(directory):
    return "--storage", directory / "study.log", "--study-name", "study"


def load_study(directory, name="study"):
    journal = optuna.storages.journal.JournalFileBackend(str(directory / "study.log"))
    return optuna.load_study(study_name=name, storage=optuna.storages.JournalStorage(journal))


def enqueue_trial(directory, **parameters):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(directory / "study.log")))
    optuna.create_study(study_name="study", storage=storage, direction="maximize").enqueue_trial(parameters)


def run_study(directory, entry, n_trials, *arguments, **kwargs):
    options = "--optimize", "--no-optim-plots", "--n-trials", n_trials, "--n-evaluations", 4, "--eval-episodes", 1
    zoo.train(directory, entry, *options, *get_study_arguments(directory), *arguments, **kwargs)
    return load_study(directory).trials


def create_tuning_entry(*callbacks, **changes):
    return zoo.create_entry(*callbacks, "test_tuning.AgentCaptureCallback", **changes)


def test_trials_get_searched_settings_share_cached_models_and_replay(tmp_path):
    space = {LATENT_DIM: [3, 5], "curiosity.scale": {"low": "1e-4", "high": 1, "log": True}, "policy_kwargs.net_arch": [[7]]}
    entry = create_tuning_entry(zoo.create_pretrain_item(), "sb3_lwm.CuriosityCallback", {"sb3_lwm.SearchSpace": space})
    trials = run_study(tmp_path, entry, 6)
    latent_dims = [agent.policy.features_extractor.features_dim for agent in agents]
    assert latent_dims == [int(trial.params[LATENT_DIM]) for trial in trials] and set(latent_dims) == {3, 5}
    assert len(list(tmp_path.glob("world_models/*"))) == 2
    for trial_id in (0, 3):
        zoo.train(tmp_path, entry, "--trial-id", trial_id, *get_study_arguments(tmp_path))
        replayed, original = agents[-1], agents[trial_id]
        assert th.equal(
            flatten_weights(replayed.policy.features_extractor), flatten_weights(original.policy.features_extractor)
        )
        assert (replayed.gamma, replayed.n_steps, replayed.policy.net_arch) == (original.gamma, original.n_steps, [7])


def test_an_extractor_in_policy_kwargs_is_kept_in_tuning_and_replay(cartpole_model, tmp_path):
    cartpole_model.save(tmp_path / "model.lwm")
    options = f"features_extractor_kwargs=dict(path={str(tmp_path / 'model.lwm')!r})"
    entry = create_tuning_entry(
        policy_kwargs=f"dict(features_extractor_class=get_class_by_name('sb3_lwm.WorldModelExtractor'), {options})"
    )
    run_study(tmp_path, entry, 2)
    zoo.train(tmp_path, entry, "--trial-id", 1, *get_study_arguments(tmp_path))
    assert [type(agent.policy.features_extractor) for agent in agents] == [WorldModelExtractor] * 3


def test_every_agent_trial_uses_the_best_model_trial(tmp_path):
    space = {"sb3_lwm.SearchSpace": {"model_trials": 4, LATENT_DIM: [1, 8]}}
    run_study(tmp_path, create_tuning_entry(zoo.create_pretrain_item(n_updates=60), space), 2)
    models = load_study(tmp_path, "study-model")
    assert len(models.trials) == 4 and {trial.params[LATENT_DIM] for trial in models.trials} == {"1", "8"}
    assert [agent.policy.features_extractor.features_dim for agent in agents] == [int(models.best_params[LATENT_DIM])] * 2


@pytest.mark.parametrize("name, message", [("pretrain.model_kwargs.latent", "'latent_dim'"), ("curiosity.scale", "Callback")])
def test_a_config_error_stops_the_study(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_study(tmp_path, create_tuning_entry(zoo.create_pretrain_item(), {"sb3_lwm.SearchSpace": {name: [3]}}), 5)
    assert len(load_study(tmp_path).trials) == 1


def test_a_diverged_model_prunes_only_its_trial(tmp_path):
    space = {"sb3_lwm.SearchSpace": {"pretrain.learning_rate": [1e4, 1e-3]}}
    trials = run_study(tmp_path, create_tuning_entry(zoo.create_pretrain_item(), space), 6)
    assert {trial.state.name for trial in trials if trial.params["pretrain.learning_rate"] == "10000.0"} == {"PRUNED"}
    assert len(trials) == 6


@pytest.mark.parametrize(
    "preset, env",
    [("thesis_acrobot", "Acrobot-v1"), ("thesis_maze", "LwmMaze-8x8-v0"), ("thesis_maze_plain", "LwmMaze-8x8-v0")],
)
def test_presets_build_their_networks(preset, env, tmp_path):
    plain = {"policy_kwargs": "dict(features_extractor_class=get_class_by_name('sb3_lwm.PlainExtractor'))"}
    space = {"sb3_lwm.SearchSpace": {"preset": preset} | ({} if "plain" in preset else {"pretrain.learning_rate": [0.01]})}
    (trial,) = run_study(
        tmp_path,
        create_tuning_entry(space, **plain) if "plain" in preset else create_tuning_entry(zoo.create_pretrain_item(), space),
        1,
        env=env,
    )
    (latent_dim,) = (value for name, value in trial.params.items() if name.endswith("latent_dim"))
    assert agents[0].policy.features_extractor.features_dim == int(latent_dim)


def test_trials_in_threads_pretrain_and_complete(tmp_path):
    entry = create_tuning_entry(zoo.create_pretrain_item(n_steps=50, n_updates=2, cache_dir=False))
    trials = run_study(tmp_path, entry, 4, "--n-jobs", 2, "--pruner", "none")
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4
    assert [type(agent.policy.features_extractor) for agent in agents] == [WorldModelExtractor] * 4


def test_two_workers_share_a_journal_and_one_model(tmp_path):
    # A sampled rollout can have thousands of steps, with an evaluation every 8
    early_stop = {"stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes": dict(max_episodes=2)}
    config = zoo.write_config(
        tmp_path / "config.yml", zoo.create_entry(zoo.create_pretrain_item(), early_stop, n_timesteps=8, n_envs=1)
    )
    task = ["--env", "CartPole-v1", "--algo", "a2c", "--conf-file", config, "-f", tmp_path, *get_study_arguments(tmp_path)]
    command = [sys.executable, "-m", "rl_zoo3.train", *task]
    options = ["--optimize", "--no-optim-plots", "--n-trials", "2", "--n-evaluations", "1", "--eval-episodes", "1"]
    workers = [subprocess.Popen(command + options) for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert len({trial.params["learning_rate"] for trial in load_study(tmp_path).trials}) == 4
    assert len(list(tmp_path.glob("world_models/*.lwm"))) == 1
    without_package = subprocess.run([*command, "--trial-id", "1"], capture_output=True, text=True)
    assert without_package.returncode and "add --gym-packages sb3_lwm" in without_package.stderr


PYTHON_CONFIG = """
from stable_baselines3.common.callbacks import CallbackList
from sb3_lwm import *
from test_tuning import AgentCaptureCallback

class FixedPretrainCallback(PretrainCallback):
    def __init__(self, model_kwargs=None):
        super().__init__(n_steps=100, n_updates=3, model_kwargs=model_kwargs)

pretraining = PretrainCallback("contrastive", 100, n_updates=3, model_kwargs=dict(net_arch=[6]))
space = SearchSpace(**{"pretrain.model_kwargs.latent_dim": [3], "curiosity.bonus": ["rnd"]})
callbacks = [%s, space, "test_tuning.AgentCaptureCallback"]
hyperparams = {"default": dict(policy="MlpPolicy", n_timesteps=8, callback=callbacks)}
"""


@pytest.mark.parametrize(
    "callbacks",
    ["pretraining, CuriosityCallback()", "CallbackList([FixedPretrainCallback(dict(net_arch=[6])), CuriosityCallback()])"],
)
def test_callback_instances_in_a_python_config_are_tuned_and_replayed(callbacks, tmp_path):
    (path := tmp_path / "config.py").write_text(PYTHON_CONFIG % callbacks)
    run_study(tmp_path, path, 1)
    zoo.train(tmp_path, path, "--trial-id", 0, *get_study_arguments(tmp_path))
    models = [agent.policy.features_extractor.world_model for agent in agents]
    assert [(model.latent_shape, model.options["net_arch"]) for model in models] == [((3,), [6])] * 2
    assert [agent.pretraining["env_steps"] for agent in agents] == [100] * 2
    assert [agent.curiosity.names for agent in agents] == [["rnd"]] * 2
    if callbacks.startswith("pretraining"):
        assert th.equal(*map(flatten_weights, models))


class CustomCallback(PretrainCallback):
    pass


def test_a_subclass_on_the_command_line_is_tuned_and_replayed(tmp_path):
    callbacks = [
        {"test_tuning.CustomCallback": dict(n_steps=100, n_updates=3)},
        {"sb3_lwm.SearchSpace": {LATENT_DIM: [3]}},
        "test_tuning.AgentCaptureCallback",
    ]
    overrides = "--hyperparams", f"callback:{str(callbacks).replace(' ', '')}"
    run_study(tmp_path, zoo.create_entry(), 1, *overrides)
    zoo.train(tmp_path, zoo.create_entry(), "--trial-id", 0, *get_study_arguments(tmp_path), *overrides)
    assert [agent.policy.features_extractor.features_dim for agent in agents] == [3, 3]


@pytest.mark.parametrize("noise_type, noise_class", [(None, type(None)), ("normal", NormalActionNoise)])
def test_td3_trial_replays_with_its_action_noise(noise_type, noise_class, tmp_path):
    enqueue_trial(tmp_path, noise_type=noise_type, net_arch="small")
    entry = dict(policy="MlpPolicy", n_timesteps=4, buffer_size=50, vec_env_wrapper="sb3_lwm.VecCuriosity")
    entry |= dict(callback="test_tuning.AgentCaptureCallback")
    run_study(tmp_path, entry, 1, env="Pendulum-v1", algo="td3")
    zoo.train(tmp_path, entry, "--trial-id", 0, *get_study_arguments(tmp_path), env="Pendulum-v1", algo="td3")
    assert [type(agent.action_noise) for agent in agents] == [noise_class] * 2
    assert agents[0].tau == agents[1].tau != 0.005


def test_her_trial_replays_with_its_goal_sampling(tmp_path, monkeypatch):
    spec = EnvSpec("BitFlipping-v0", BitFlippingEnv, kwargs=dict(n_bits=3))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    enqueue_trial(tmp_path, n_sampled_goal=2, goal_selection_strategy="final", net_arch="small")
    entry = dict(policy="MultiInputPolicy", n_timesteps=4, buffer_size=50, replay_buffer_class="HerReplayBuffer")
    entry |= dict(
        replay_buffer_kwargs="dict(copy_info_dict=True)", callback=["sb3_lwm.SearchSpace", "test_tuning.AgentCaptureCallback"]
    )
    run_study(tmp_path, entry, 1, env=spec.id, algo="dqn")
    zoo.train(tmp_path, entry, "--trial-id", 0, *get_study_arguments(tmp_path), env=spec.id, algo="dqn")
    expected = dict(copy_info_dict=True, n_sampled_goal=2, goal_selection_strategy="final")
    assert [agent.replay_buffer_kwargs for agent in agents] == [expected] * 2


class FailingCallback(BaseCallback):
    def _on_step(self):
        raise ValueError("NaN")


def test_a_value_error_during_training_prunes_only_its_trial(tmp_path):
    with pytest.raises(ValueError, match="No trials are completed"):
        run_study(tmp_path, zoo.create_entry("test_tuning.FailingCallback", "sb3_lwm.SearchSpace"), 2)
    assert [trial.state.name for trial in load_study(tmp_path).trials] == ["PRUNED"] * 2


def test_a_config_that_only_mentions_the_package_is_tuned_as_by_the_zoo(tmp_path):
    checkpoints = {
        "stable_baselines3.common.callbacks.CheckpointCallback": dict(save_freq=999, save_path=f"{tmp_path}/sb3_lwm")
    }
    (trial,) = run_study(tmp_path, create_tuning_entry(checkpoints), 1)
    assert not any("sb3_lwm" in name for name in trial.params | trial.user_attrs)


@pytest.mark.parametrize(
    "name, text, env_id, message",
    [
        ("c.yml", "default: {n_envs: 1}", "PongNoFrameskip-v4", "'PongNoFrameskip-v4' or 'atari'"),
        ("c.yml", "Acrobot-v1: {n_envs: 1}", "CartPole-v1", "not found .*CartPole-v1"),
        ("c.yml", "default:", "CartPole-v1", "'CartPole-v1' or 'default'"),
        ("c.py", "params = {}", "CartPole-v1", "hyperparams"),
        ("c.YML", "default: {n_envs: 1}", "CartPole-v1", "extension '.YML'"),
    ],
)
def test_an_unusable_config_is_refused_with_its_cause(name, text, env_id, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        create_env_from_config(env_id, tmp_path / name)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"preset": "thesis_mase"}, "'thesis_maze'"),
        ({"pretrian.n_steps": [1]}, "'pretrain.<option>'"),
        ({"pretrain.n_steps": 5}, "list of choices"),
        ({"pretrain.n_steps": {"low": 5, "hihg": 9}}, "'high'"),
        ({"pretrain.n_steps": {"low": 0, "high": 9, "log": True}}, "above 0"),
    ],
)
def test_an_invalid_space_raises_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        SearchSpace(**options)
