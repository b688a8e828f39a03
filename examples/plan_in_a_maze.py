"""Learn a model of small mazes from random-policy data, and plan with it in larger ones."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lwm import LatentPlanner, WorldModel, collect_transitions, pretrain
from sb3_lwm.envs import native_vec_env

data = collect_transitions(native_vec_env(make_vec_env("LwmMaze-8x8-v0", 32)), n_steps=20_000, seed=0)
pretrain(data, objective="grid", n_updates=1500, seed=0).save("maze.lwm")

planner = LatentPlanner(WorldModel.load("maze.lwm"))
returns, _ = evaluate_policy(planner, make_vec_env("LwmMaze-28x28-v0", 4, seed=1), 20, return_episode_rewards=True)
print(f"Goals reached of 20: {sum(episode_return > 0 for episode_return in returns)}")
