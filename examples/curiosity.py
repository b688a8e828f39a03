"""PPO reaches MountainCar's goal with ICM's intrinsic reward. Until it does, every episode returns -200."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import VecCuriosity

venv = VecCuriosity(VecNormalize(make_vec_env("MountainCar-v0", 16)), scale="lin_0.01")
agent = PPO("MlpPolicy", venv, n_steps=16, gae_lambda=0.98, n_epochs=4, seed=0).learn(60_000)
print(f"Best recent return: {max(episode['r'] for episode in agent.ep_info_buffer):.0f}")
