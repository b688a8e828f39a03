"""When ``compare`` reuses a run, and at which step it plots an episode."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import zoo
from dask.distributed import LocalCluster
from gymnasium import spaces
from helpers import create_noise_venv
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecMonitor

from sb3_lwm import PretrainCallback, collect_transitions, pretrain
from sb3_lwm.cli import main
from sb3_lwm.envs import native_vec_env
from sb3_lwm.zoo import runs
from sb3_lwm.zoo.run_process import EpisodeRecorder

PROJECT_FILES = {
    "my_envs/__init__.py": "import gymnasium\ngymnasium.register('Line-v0', 'my_envs.line:Line', max_episode_steps=10)",
    "my_envs/base.py": "import gymnasium\nclass Base(gymnasium.Env): pass",
    "my_envs/line.py": """
import os, gymnasium as gym, numpy as np
from my_envs.base import Base
TEXTURE, SCENE, HAS_OVERRIDES = "texture.png", "scene.xml", os.path.exists("overrides.json")
class Line(Base):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    def __init__(self):
        self.reward = sum(float(open(f"levels/{name}").read()) for name in os.listdir("levels"))
        self.reward *= float(os.environ.get("LINE_REWARD_SCALE", 1))
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}
    def step(self, action):
        return self.np_random.random(1, np.float32), self.reward, False, False, {}
""",
    "my_envs/texture.png": "read by native code",
    "my_envs/scene.xml": '<mujoco><compiler meshdir="meshes"/><include file="parts/arm.xml"/></mujoco>',
    "my_envs/parts/arm.xml": "<mujoco><asset><mesh file='arm.stl'/></asset></mujoco>",
    "my_envs/meshes/arm.stl": "read by native code",
    "my_envs/unused.py": "",
    "my_wrappers.py": "import gymnasium\nclass Identity(gymnasium.Wrapper): pass",
    "levels/1": "2",
    "config.py": """
from sb3_lwm import WorldModelExtractor
extractor = dict(features_extractor_class=WorldModelExtractor, features_extractor_kwargs=dict(path="model file.lwm"))
entry = dict(policy="MlpPolicy", n_timesteps=64, n_steps=64, env_wrapper="my_wrappers.Identity", policy_kwargs=extractor)
hyperparams = {"default": entry}
""",
}
ZOO_ARGUMENTS = ["--vec-env", "subproc", "--gym-packages", "my_envs"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def train_in_project(project, arguments=ZOO_ARGUMENTS):
    return runs.train(project / "out", "ppo", "Line-v0", project / "config.py", 1, arguments, working_directory=project)


def save_model(path, seed):
    data = collect_transitions(create_noise_venv(spaces.Box(-1, 1, (1,)), spaces.Discrete(2)), 100, seed=seed)
    pretrain(data, n_updates=2, seed=seed).save(path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's project with one finished run, whose env is imported only by the worker of a SubprocVecEnv."""
    directory = tmp_path_factory.mktemp("my project")
    for name, text in PROJECT_FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    save_model(directory / "model file.lwm", seed=0)
    train_in_project(directory)
    return directory


@pytest.fixture
def find_change(project, monkeypatch, capsys):
    """:return: a function that gives the reason for training again, or None. A new process fails immediately."""
    monkeypatch.setattr(sys, "executable", shutil.which("false"))

    def find_reason(*arguments):
        capsys.readouterr()
        try:
            train_in_project(project, *arguments)
        except ChildProcessError:
            return capsys.readouterr().err

    return find_reason


@pytest.mark.parametrize(
    "name", sorted({*PROJECT_FILES, "model file.lwm", "levels/2", "overrides.json"} - {"my_envs/unused.py"})
)
def test_a_changed_input_invalidates_a_run_until_it_is_restored(name, project, find_change):
    path = project / name
    content = path.read_bytes() if path.exists() else None
    path.write_bytes((content or b"") + b"\n")
    change = find_change()
    path.unlink() if content is None else path.write_bytes(content)
    assert f"{path.parent if name == 'levels/2' else path} changed" in change
    assert find_change() is None


def test_changed_settings_invalidate_a_run_and_unrelated_changes_do_not(project, find_change, monkeypatch):
    (project / "my_envs/unused.py").write_text("edited = True")
    (project / "notes.txt").touch()
    (project / "config.py").touch()
    monkeypatch.setenv("UNRELATED_VARIABLE", "1")
    assert find_change() is None
    assert "the arguments changed" in find_change([*ZOO_ARGUMENTS, "-n", "128"])
    for name in ("LINE_REWARD_SCALE", "PYTHONPATH"):
        monkeypatch.setenv(name, "3")
        assert f"${name} changed" in find_change()


def test_a_run_depends_on_the_libraries_that_it_imported(project):
    record = next(project.glob("out/attempt-*/finished.json")).read_text()
    for name in ("torch.version", "torch._C", "stable_baselines3.ppo.ppo", "rl_zoo3.exp_manager", "sb3_lwm.sb3.extractor"):
        assert sys.modules[name].__file__ in record


def test_a_refitted_model_is_trained_again_and_the_previous_run_is_kept(project, capsys):
    model_path, first = project / "model file.lwm", train_in_project(project)
    model_bytes, agent_bytes = model_path.read_bytes(), first.agent_path.read_bytes()
    assert first.read_episodes()["r"].to_dict() == dict.fromkeys(range(10, 64, 10), 20)
    save_model(model_path, seed=1)
    second = train_in_project(project)
    assert second.directory != first.directory
    (archived,) = project.glob("out/previous-*")
    assert next(archived.rglob("*.zip")).read_bytes() == agent_bytes and str(archived) in capsys.readouterr().err
    model_path.write_bytes(model_bytes)
    assert train_in_project(project) == first and "Reusing" in capsys.readouterr().err


def test_an_env_id_with_a_space_is_passed_as_one_argument():
    with pytest.raises(ChildProcessError, match="My Env-v0 not found"):
        runs.train(Path("out"), "ppo", "My Env-v0", None, 1)


def create_pyramids():
    return make_vec_env("LwmPyramids-v0", 4, env_kwargs={"max_episode_steps": 10})


@pytest.mark.parametrize(
    "algorithm, create_env",
    [
        (PPO, create_pyramids),
        (PPO, lambda: native_vec_env(create_pyramids())),
        (DQN, lambda: VecMonitor(create_pyramids())),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_simultaneous_episodes_end_at_the_same_step(algorithm, create_env):
    options = dict(n_steps=20, n_epochs=1) if algorithm is PPO else dict(buffer_size=100)
    callbacks = [PretrainCallback(n_steps=60, n_updates=2), recorder := EpisodeRecorder()]
    algorithm("MlpPolicy", create_env(), seed=0, **options).learn(80, callbacks)
    assert [episode["num_timesteps"] for episode in recorder.episodes] == [40] * 4 + [80] * 4


def test_episodes_under_a_frame_skip_end_at_agent_steps():
    settings = dict(env_kwargs={"max_episode_steps": 36}, wrapper_kwargs={"noop_max": 0, "frame_skip": 3})
    venv, recorder = make_atari_env("ale_py:PongNoFrameskip-v4", 2, seed=0, **settings), EpisodeRecorder()
    DQN("MlpPolicy", venv, buffer_size=10, seed=0).learn(40, recorder)
    # FireResetEnv takes two of each episode's 12 steps
    assert [(episode["num_timesteps"], episode["l"]) for episode in recorder.episodes] == [(20, 36)] * 2 + [(40, 36)] * 2


def test_episodes_of_ars_end_with_their_population():
    recorder = EpisodeRecorder()
    ARS("LinearPolicy", make_vec_env("Pendulum-v1", env_kwargs={"max_episode_steps": 5}), n_delta=2).learn(40, recorder)
    assert [episode["num_timesteps"] for episode in recorder.episodes] == [20] * 4 + [40] * 4


def test_compare_gives_the_same_table_after_sigkill_and_on_dask(tmp_path):
    zoo.write_config(
        tmp_path / "=model.yml", zoo.create_entry(zoo.create_pretrain_item(seed=0, cache_dir="cache"), n_timesteps=256)
    )
    command = "compare =model.yml --env CartPole-v1 --seeds 1 2".split()
    script = [sys.executable, "-c", "from sb3_lwm.cli import main; main()", *command, "--n-jobs", "1", "--out", "killed"]
    process = subprocess.Popen(script, start_new_session=True)
    while not any(tmp_path.glob("killed/=model/2/*/output.log")):
        assert process.poll() is None
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    finished = list(tmp_path.glob("killed/=model/1/*/"))
    main([*command, "--out", "killed"])
    assert list(tmp_path.glob("killed/=model/1/*/")) == finished and len(list(tmp_path.glob("killed/=model/2/*/"))) == 1
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        main([*command, "--out", "dask", "--dask", cluster.scheduler_address])
    table = pd.read_csv("killed/table.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv("dask/table.csv"))
    assert table.loc[0, ["config", "seeds", "all steps"]].tolist() == ["config =model", 2, 456]
    assert pd.read_csv("dask/curves.csv")["steps"].min() > 200 and (tmp_path / "dask/curves.png").is_file()
    records = set(tmp_path.glob("*/=model/*/*/finished.json"))
    for name in ("killed", "dask"):
        main([*command, "--out", name])
    assert set(tmp_path.glob("*/=model/*/*/finished.json")) == records
