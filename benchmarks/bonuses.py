"""Each bonus alone, at the default scale, on a grid, a vector and a pixel task, with the PPO settings of ppo_explore.yml."""

from functools import partial

from harness import TRAINING_SEEDS, format_overrides, run_jobs, summarize_learning, train_agent

from sb3_lwm.curiosity import BONUSES

MULTI_ROOM = "MiniGrid-MultiRoom-N4-S5-v0"
PIXEL_OVERRIDES = dict(
    env_wrapper=["minigrid.wrappers.RGBImgPartialObsWrapper", "minigrid.wrappers.ImgObsWrapper"],
    policy="CnnPolicy",
    policy_kwargs="dict(net_arch=[])",
)
# The env, its steps, its return threshold, and changes to its entry
TASKS = {
    "grid": (MULTI_ROOM, 150_000, 0.7, {}),
    "vector": ("LwmPyramids-v0", 600_000, 0.9, {}),
    "pixels": (MULTI_ROOM, 150_000, 0.7, PIXEL_OVERRIDES),
}
SMALL_MODEL = {"latent_dim": 32, "net_arch": [128], "transition_arch": [128]}


def run_job(task: str, bonus: str, seed: int) -> dict:
    env_id, n_steps, threshold, overrides = TASKS[task]
    callbacks = [{"sb3_lwm.CuriosityCallback": {"bonus": bonus, "model_kwargs": SMALL_MODEL}}] if bonus in BONUSES else []
    arguments = "-n", str(n_steps), *format_overrides(callback=callbacks, **overrides)
    run = train_agent(f"bonuses/{task}/{bonus}", "ppo", env_id, "ppo_explore.yml", seed, *arguments)
    return summarize_learning(run, 100, threshold)


jobs = [(task, bonus, seed) for seed in TRAINING_SEEDS[:3] for task in TASKS for bonus in (*BONUSES, "none")]
run_jobs("bonuses", {"/".join(map(str, job)): partial(run_job, *job) for job in jobs})
