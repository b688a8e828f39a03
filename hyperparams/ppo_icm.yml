# PPO with ICM's intrinsic reward.

LwmPyramids-v0:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.CuriosityCallback:
        scale: 0.0003
        batch_size: 1024
        center: false
        model_kwargs: {latent_dim: 32, net_arch: [128], transition_arch: [128]}
  n_envs: 64
  n_timesteps: 3000000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)
  n_steps: 128
  batch_size: 512
  n_epochs: 3
  learning_rate: lin_1e-3
  ent_coef: 0.01

# The Zoo's PPO settings
MountainCar-v0:
  callback:
    - sb3_lwm.CuriosityCallback: {scale: lin_0.01, center: false}
  normalize: true
  n_envs: 16
  n_timesteps: 300000
  policy: MlpPolicy
  n_steps: 16
  gae_lambda: 0.98
  n_epochs: 4

# The Zoo's PPO settings
atari:
  env_wrapper: sb3_lwm.envs.wrap_atari
  frame_stack: 4
  callback: sb3_lwm.CuriosityCallback
  n_envs: 8
  n_timesteps: 10000000
  policy: CnnPolicy
  n_steps: 128
  n_epochs: 4
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

default:
  callback: sb3_lwm.CuriosityCallback
  normalize: true
  n_envs: 8
  n_timesteps: 1000000
  policy: MlpPolicy
  n_steps: 256
  batch_size: 128
