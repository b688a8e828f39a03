import copy
import re
import sys

import numpy as np
import pytest
import torch as th
import zoo
from helpers import flatten_weights
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import WorldModel, collect_transitions, pretrain
from sb3_lwm.cli import main


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def run_command(command):
    main(command.split())


def get_error(command, capsys):
    with pytest.raises(SystemExit, match=r"^[12]$"):
        run_command(command)
    return capsys.readouterr().err


@pytest.fixture
def stored_data(cartpole_model):
    """Writes m.lwm, and t.lwm with 40 steps."""
    cartpole_model.save("m.lwm")
    collect_transitions(make_vec_env("CartPole-v1", 2), 40, seed=1).save("t.lwm")


def test_pretrain_follows_the_config_and_saved_transitions_give_the_same_model(tmp_path):
    zoo.write_config(tmp_path / "c.yml", zoo.create_entry(zoo.create_pretrain_item(), frame_stack=2, normalize=True))
    run_command("pretrain --env CartPole-v1 --conf-file c.yml --out a.lwm --save-transitions data.lwm")
    run_command("pretrain --transitions data.lwm --n-updates 10 --out b.lwm")
    first, second = WorldModel.load("a.lwm"), WorldModel.load("b.lwm")
    assert first.observation_space.shape == (8,) and th.equal(flatten_weights(first), flatten_weights(second))
    run_command("inspect a.lwm --env CartPole-v1 --conf-file c.yml --n-steps 200")
    assert "mrr at 10" in (tmp_path / "a.html").read_text()
    assert not (tmp_path / "logs").exists() and not (tmp_path / "ppo").exists()


@pytest.mark.parametrize(
    "env, objective, expected_text",
    [("LwmMaze-8x8-v0", "vae", "rank correlation"), ("Pendulum-v1", "predictive", "reconstructions")],
)
def test_inspect_writes_metrics_and_plots_and_escapes_the_title(env, objective, expected_text, tmp_path):
    run_command(f"pretrain --env {env} --objective {objective} --n-steps 800 --n-updates 300 --out <b>.lwm")
    run_command(f"inspect <b>.lwm --env {env} --n-steps 200 --out page.html")
    page = (tmp_path / "page.html").read_text()
    assert expected_text in page and page.count("<img") == 4 and "<b>" not in page


def test_pretrain_needs_no_agent_hyperparameters_and_accepts_scientific_notation(tmp_path):
    (tmp_path / "c.yml").write_text("CartPole-v1: {frame_stack: 2, learning_rate: 1e-3}")
    run_command("pretrain --env CartPole-v1 --conf-file c.yml --n-steps 2e2 --n-updates 1e1 --out m.lwm")
    assert WorldModel.load("m.lwm").summary["env_steps"] == 200


def test_hyperparams_replaces_no_file(tmp_path):
    (tmp_path / "ppo.yml").write_text("existing")
    run_command("hyperparams .")
    assert (tmp_path / "ppo.yml").read_text() == "existing"
    assert (tmp_path / "ppo_icm.yml").read_bytes() == (zoo.ROOT / "hyperparams" / "ppo_icm.yml").read_bytes()


@pytest.mark.parametrize(
    "command, message",
    [
        ("inspect missing.lwm --env CartPole-v1", "no world model file"),
        ("pretrain --env CartPol-v1 --out m.lwm", "CartPole"),
        ("pretrain --env CartPole-v1 --objective vea --out m.lwm", "'vae'"),
        ("compare missing.yml --env CartPole-v1", "no config at missing.yml"),
        ("compare broken.yml --env CartPole-v1", 'broken.yml", line 1'),
        ("pretrain --env CartPole-v1 --conf-file broken.yml --out m.lwm", 'broken.yml", line 1'),
        ("pretrain --env CartPole-v1 --conf-file empty.yml --out m.lwm", "empty.yml has no entries"),
        ("pretrain --env CartPole-v1 --n-steps 0 --out m.lwm", "at least 1"),
        ("pretrain --env CartPole-v1 --n-steps 1e12 --out .", "is a directory"),
        ("pretrain --env CartPole-v1 --out m.lwm --save-transitions ./m.lwm", "would replace"),
        ("pretrain --transitions empty.yml --out empty.yml", "would replace"),
        ("inspect empty.yml --env CartPole-v1 --out empty.yml", "would replace"),
        ("pretrain --env CartPole-v1 --conf-file c.YML --out m.lwm", "extension '.YML'"),
        ("compare c.YML --env CartPole-v1", "extension '.YML'"),
        ("pretrain --env CartPole-v1 --conf-file missing.yml --out m.lwm", "missing.yml"),
        ("pretrain --env CartPole-v1 --conf-file broken.py --out m.lwm", "broken.py.*SyntaxError"),
        ("pretrain --env CartPole-v1 --conf-file empty.py --out m.lwm", "empty.py.*hyperparams"),
        ("pretrain --env CartPole-v1 --conf-file wrapper.yml --out m.lwm", "wrapper.yml.*Missing"),
        ("pretrain --env CartPole-v1 --gym-packages ./envs.py --out m.lwm", "not a module name"),
        ("pretrain --env CartPole-v1 --device cuda:99 --out m.lwm", "cannot use 'cuda:99'"),
        ("pretrain --env CartPole-v1 --seed -1 --out m.lwm", "seed"),
        ("pretrain --minari missing-v0 --out m.lwm", "no Minari data set missing-v0"),
        ("pretrain --transitions t.lwm --n-steps 5 --out m.lwm", "--n-steps needs --env"),
        ("inspect m.lwm --transitions t.lwm --n-steps 5", "--n-steps needs --env"),
        ("inspect m.lwm --minari a-v0 --seed 0", "--seed needs --env"),
        ("inspect m.lwm --env CartPole-v1 --states s.npy", "--states needs --transitions"),
        ("compare wrapper.yml --env CartPole-v1 --n-jobs 2 --dask address", "not allowed with"),
        ("compare wrapper.yml --env CartPole-v1 --seeds -1", "seeds must be"),
        ("compare wrapper.yml --env CartPole-v1 --out empty.yml", "Cannot write"),
        ("compare wrapper.yml --env CartPole-v1 --gym-packages json -- --gym-packages csv", "both before and after"),
        ("compare wrapper.yml --env CartPole-v1 -- --seed=3", "--seed cannot be passed"),
        ("compare wrapper.yml --env CartPole-v1 -- --optimize", "--optimize cannot be passed"),
        ("compare wrapper.yml --env CartPole-v1 -- -f logs", "-f cannot be passed"),
    ],
)
def test_invalid_command_exits_with_error_message(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    files = {"empty.yml": "", "empty.py": "", "broken.yml": "default: [", "broken.py": "hyperparams = {"}
    for name, text in (files | {"c.YML": "default: {}", "wrapper.yml": "default: {env_wrapper: gymnasium.Missing}"}).items():
        (tmp_path / name).write_text(text)
    assert re.search(message, get_error(command, capsys))


@pytest.mark.parametrize(
    "write_states, message",
    [
        (lambda file: None, "--states s.npy"),
        (lambda file: file.write(b"1,2\n3,4\n5,6\n"), "--states s.npy"),
        (lambda file: np.savez(file, np.zeros(40)), "--states s.npy"),
        (lambda file: np.save(file, np.full(40, None)), "--states s.npy"),
        (lambda file: np.save(file, np.zeros(39)), r"40 steps.*\(39,\)"),
        (lambda file: np.save(file, np.zeros((40, 0))), r"\(40, 0\)"),
        (lambda file: np.save(file, 1.0), r"shape \(\)"),
        (lambda file: np.save(file, np.full(40, "a")), "dtype <U1"),
        (lambda file: np.save(file, np.where(np.arange(40) == 7, np.nan, 0)), "NaN or infinity at step 7"),
    ],
)
def test_inspect_rejects_invalid_states(write_states, message, stored_data, capsys):
    with open("s.npy", "wb") as file:
        write_states(file)
    assert re.search(message, get_error("inspect m.lwm --transitions t.lwm --states s.npy", capsys))


def test_inspect_probes_valid_states(stored_data, capsys):
    data = collect_transitions(make_vec_env("CartPole-v1", 2), 400, seed=1)
    data.save("t.lwm")
    states = data.observations(data.sources)[:, 1]
    np.save("s.npy", states)
    run_command("inspect m.lwm --transitions t.lwm --states s.npy")
    rmse, std = map(float, re.findall(r"of state 0 +(\S+)", capsys.readouterr().out))
    assert std == pytest.approx(states.std(), rel=1e-4) and rmse < std / 2


def test_inspect_rejects_data_with_other_normalization(stored_data, capsys):
    for seed in (0, 1):
        data = collect_transitions(VecNormalize(make_vec_env("CartPole-v1", 2)), 100, seed=seed)
        data.save(f"normalized{seed}.lwm")
    pretrain(data, n_updates=5, seed=0).save("n.lwm")
    for model_name, data_name in [("n", "t"), ("n", "normalized0"), ("m", "normalized1")]:
        assert "VecNormalize" in get_error(f"inspect {model_name}.lwm --transitions {data_name}.lwm", capsys)
    run_command("inspect n.lwm --transitions normalized1.lwm")
    assert "mrr at 1" in capsys.readouterr().out


def test_inspect_does_not_import_the_objective_that_a_file_names(stored_data, cartpole_model, tmp_path):
    (tmp_path / "named_by_file.py").touch()
    model = copy.deepcopy(cartpole_model)
    model.trained_with = model.trained_with._replace(name="named_by_file.Objective")
    model.save("m.lwm")
    with pytest.warns(UserWarning, match="Skipping the reconstructions.*named_by_file"):
        run_command("inspect m.lwm --transitions t.lwm")
    assert "named_by_file" not in sys.modules and "mrr at 1" in (tmp_path / "m.html").read_text()


def test_inspect_refuses_an_agent_without_a_world_model(capsys):
    PPO("MlpPolicy", "CartPole-v1").save("a.zip")
    assert "has no world model" in get_error("inspect a.zip --env CartPole-v1", capsys)
    assert "needs --env" in get_error("inspect a.zip", capsys)
    assert "not the directory of a finished Zoo run" in get_error("inspect .", capsys)


def test_inspect_accepts_a_stacked_maze_and_a_python_config_in_the_working_directory(tmp_path, capsys):
    (tmp_path / "local_settings.py").write_text("N_STACK = 2")
    (tmp_path / "c.py").write_text("from local_settings import N_STACK\nhyperparams = {'default': {'frame_stack': N_STACK}}")
    run_command("pretrain --env LwmMaze-8x8-v0 --conf-file c.py --n-steps 100 --n-updates 2 --out m.lwm")
    run_command("inspect m.lwm --env LwmMaze-8x8-v0 --conf-file c.py --n-steps 1")
    assert WorldModel.load("m.lwm").observation_space.shape == (6, 8, 8)
    assert "rank correlation" not in capsys.readouterr().out
