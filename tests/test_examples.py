"""Each example runs, and reaches the result that it documents."""

import copy
import re
import runpy
import sys

import pytest
import zoo


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(zoo.ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.mark.parametrize(
    "name, threshold",
    [("one_line", 150), ("curiosity", -199), ("plan_in_a_maze", 19), ("draw_keypoints", 3), ("imagination", -250)],
)
def test_example_reaches_its_threshold(name, threshold, run_example):
    assert float(run_example(name).split()[-1]) >= threshold


def test_the_demo_agent_solves_new_maps(run_example, tmp_path):
    entry = copy.deepcopy(zoo.CONFIGS["ppo"]["LwmMaze-16x16-v0"]) | {"n_timesteps": 4000}
    entry["callback"][0]["sb3_lwm.PretrainCallback"]["n_steps"] = 30_000
    zoo.train(tmp_path, entry, "--eval-freq", -1, env="LwmMaze-16x16-v0")
    output = run_example("draw_maze_paths", ".", "paths.png")
    assert int(re.search(r"(\d+) of 100 new maps", output)[1]) >= 90
    assert (tmp_path / "paths.png").is_file()


def test_the_demo_plots_the_evaluations_of_both_runs(run_example, tmp_path):
    for name in ("imagination", "plain"):
        (tmp_path / name).mkdir()
        zoo.train(tmp_path / name, zoo.create_entry(), "--eval-freq", 32, "--eval-episodes", 1)
    assert run_example("plot_evaluations", ".", "curves.png").count("after 64\n") == 2
    assert (tmp_path / "curves.png").is_file()
