"""Plot the paths of the Zoo's latest maze agent on new maps: python draw_maze_paths.py LOG_DIRECTORY IMAGE_PATH"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3 import PPO

import sb3_lwm  # noqa: F401

ENV_ID, N_MAPS = "LwmMaze-16x16-v0", 100
log_directory, image_path = sys.argv[1:]
agent = PPO.load(max(Path(log_directory).glob(f"ppo/*/{ENV_ID}.zip"), key=lambda path: path.stat().st_mtime))
env, episodes = gym.make(ENV_ID, render_mode="rgb_array"), []
for seed in range(N_MAPS):
    observation, _ = env.reset(seed=seed)
    frame, observations, done = env.render(), [observation], False
    while not done:
        observation, _, terminated, truncated, info = env.step(agent.predict(observation, deterministic=True)[0])
        observations.append(observation)
        done = terminated or truncated
    episodes.append((frame, np.array([np.argwhere(planes[2])[0] for planes in observations]), info["is_success"]))

figure = Figure(figsize=(12, 2), layout="constrained")
longest = sorted(episodes, key=lambda episode: -len(episode[1]))[:6]
for axes, (frame, path, _) in zip(figure.subplots(1, 6), longest, strict=True):
    axes.imshow(frame, extent=(-0.5, 15.5, 15.5, -0.5))
    axes.plot(path[:, 1], path[:, 0], ".-")
    axes.set_axis_off()
figure.savefig(image_path)
print(f"Reached the goal on {sum(success for *_, success in episodes)} of {N_MAPS} new maps. The longest paths: {image_path}")
