"""The thesis's three agents on its three envs: the runs of `sb3-lwm compare`, and the plots of docs/study.md."""

from functools import partial

import pandas as pd
from harness import (
    MAZE,
    PONG,
    THESIS_AGENTS,
    find_level_steps,
    find_threshold_step,
    format_overrides,
    load_results,
    read_config_entry,
    run_jobs,
    save_figure,
    train_agent,
)
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import collect_transitions
from sb3_lwm.analysis.comparison import compute_learning_curves, plot_learning_curves
from sb3_lwm.analysis.pictures import plot_reconstructions
from sb3_lwm.envs import native_vec_env
from sb3_lwm.zoo.runs import Run

# For each env: the plot's file name, the seeds, the Monitor column, and the y-axis label
STUDIES = {
    "Acrobot-v1": ("acrobot", range(200, 400, 20), "r", "return"),
    MAZE: ("maze", range(200, 300, 20), "level", "level"),
    PONG: ("pong", (200, 220), "r", "return"),
}


def save_reconstructions(run: Run) -> None:
    """Uses the pretrained model, before fine-tuning, on held-out frames."""
    data = collect_transitions(native_vec_env(make_vec_env(f"ale_py:{PONG}")), 600, seed=100)
    model = PPO.load(run.agent_path).policy.features_extractor.world_model
    save_figure(plot_reconstructions(model, data.observations(data.sources[100::100])), "pong_vae", dpi=60)


def run_job(env_id: str, agent: str, seed: int, metric: str) -> dict:
    run = train_agent(f"study/{env_id}/{agent}", "ppo", env_id, f"ppo_{agent}.yml", seed)
    curve, values = compute_learning_curves({(agent, seed): run}, metric), run.read_episodes()[metric]
    result = {"final": round(curve["value"].iloc[-1], 2), "seconds": round(run.seconds)}
    if env_id == MAZE:
        result["entered_at"] = find_level_steps(values)
    elif env_id == PONG:
        if (agent, seed) == ("vae", 200):
            save_reconstructions(run)
    else:
        result["steps_to_threshold"] = find_threshold_step(values.rolling(20).mean(), -100)
    # Every other point, counted from the end
    return result | {"curve": [(steps, round(value, 2)) for steps, value in curve[["steps", "value"]].to_numpy()[::-2][::-1]]}


def run_centering_ablation(seed: int) -> dict:
    """The contrastive agent with centered input and an effectively untrained encoder."""
    callbacks = read_config_entry("ppo_contrastive.yml", PONG)["callback"]
    callbacks[0]["sb3_lwm.PretrainCallback"].update(n_updates=1, learning_rate=1e-9)
    run = train_agent(
        "study/centered only", "ppo", PONG, "ppo_contrastive.yml", seed, "-n", "200000", *format_overrides(callback=callbacks)
    )
    return {"final": round(run.read_episodes()["r"].loc[227_500:250_000].mean(), 2), "seconds": round(run.seconds)}


def save_curves(env_id: str, name: str, seeds, label: str) -> None:
    results = load_results("study")
    if all(f"{env_id}/{agent}/{seed}" in results for agent in THESIS_AGENTS for seed in seeds):
        points = [
            (agent, *point)
            for agent in THESIS_AGENTS
            for seed in seeds
            for point in results[f"{env_id}/{agent}/{seed}"]["curve"]
        ]
        curves = pd.DataFrame(points, columns=["config", "steps", "value"])
        save_figure(plot_learning_curves(curves, f"{env_id}, {len(seeds)} seeds", label), name)


for env_id, (name, seeds, metric, label) in STUDIES.items():
    jobs = {
        f"{env_id}/{agent}/{seed}": partial(run_job, env_id, agent, seed, metric) for seed in seeds for agent in THESIS_AGENTS
    }
    run_jobs("study", jobs)
    save_curves(env_id, name, seeds, label)
run_jobs("study", {f"{PONG}/centered only/200": partial(run_centering_ablation, 200)})
