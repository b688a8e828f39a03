# A2C with ICM's intrinsic reward.

LwmPyramids-v0:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.CuriosityCallback:
        # Annealed to 0, because a constant intrinsic reward can make A2C avoid termination
        scale: lin_0.0002
        batch_size: 1024
        center: false
        model_kwargs: {latent_dim: 32, net_arch: [128], transition_arch: [128]}
  n_envs: 64
  n_timesteps: 8000000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)
  n_steps: 16
  gae_lambda: 0.95
  normalize_advantage: true
  use_rms_prop: false
  learning_rate: 0.001
  ent_coef: 0.015

MountainCar-v0:
  callback:
    - sb3_lwm.CuriosityCallback: {scale: lin_0.01, center: false}
  normalize: true
  n_envs: 16
  n_timesteps: 500000
  policy: MlpPolicy
  n_steps: 16

# The Zoo's A2C settings
atari:
  env_wrapper: sb3_lwm.envs.wrap_atari
  frame_stack: 4
  callback: sb3_lwm.CuriosityCallback
  n_envs: 16
  n_timesteps: 10000000
  policy: CnnPolicy
  policy_kwargs: dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))
  ent_coef: 0.01
  vf_coef: 0.25

default:
  callback: sb3_lwm.CuriosityCallback
  normalize: true
  n_envs: 16
  n_timesteps: 1000000
  policy: MlpPolicy
