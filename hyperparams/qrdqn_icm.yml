# QR-DQN with ICM's intrinsic reward, which is recomputed for each replayed batch.

LwmPyramids-v0:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.CuriosityCallback:
        scale: 0.0003
        center: false
        model_kwargs: {latent_dim: 32, net_arch: [128], transition_arch: [128]}
  n_envs: 64
  n_timesteps: 5000000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128], n_quantiles=8, optimizer_class=th.optim.Adam, optimizer_kwargs=dict(eps=1e-7))
  buffer_size: 500000
  learning_starts: 20000
  n_steps: 5
  train_freq: 4
  batch_size: 256
  target_update_interval: 16000
  learning_rate: 0.0005
  exploration_fraction: 0.02
  exploration_final_eps: 0.05

# The Zoo's QR-DQN settings
MountainCar-v0:
  callback:
    - sb3_lwm.CuriosityCallback: {scale: lin_0.1, center: false}
  n_timesteps: 120000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[256, 256], n_quantiles=25)
  buffer_size: 10000
  learning_starts: 1000
  train_freq: 16
  gradient_steps: 8
  batch_size: 128
  gamma: 0.98
  target_update_interval: 600
  learning_rate: 0.004
  exploration_fraction: 0.2
  exploration_final_eps: 0.07

# The Zoo's QR-DQN settings, with a buffer of 6 GB
atari:
  env_wrapper: sb3_lwm.envs.wrap_atari
  frame_stack: 4
  callback: sb3_lwm.CuriosityCallback
  n_timesteps: 10000000
  policy: CnnPolicy
  buffer_size: 100000
  learning_starts: 50000
  exploration_fraction: 0.025

default:
  callback: sb3_lwm.CuriosityCallback
  n_envs: 8
  n_timesteps: 1000000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128], n_quantiles=25)
  buffer_size: 100000
  learning_starts: 1000
  n_steps: 3
  train_freq: 1
  batch_size: 128
  target_update_interval: 2000
  learning_rate: 0.001
  exploration_fraction: 0.05
  exploration_final_eps: 0.05
