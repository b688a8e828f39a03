# Our best world-model agent for each env.

# Frozen keypoints where they explain the frames, and elsewhere the fine-tuned motion encoder. 480k steps and pretraining's 16k
# stay within 500k. The settings that suit keypoints on Pong stall convolutions on Seaquest, hence the overrides.
atari:
  vec_env_wrapper:
    - sb3_lwm.envs.native_vec_env: {n_stack: 3}
  callback:
    - sb3_lwm.PretrainCallback:
        n_steps: 16000
        repeat_probability: 0
        fine_tuning_overrides: {learning_rate: lin_8e-4, n_steps: 64, batch_size: 128, n_epochs: 3, gamma: 0.99, ent_coef: 0.01}
  normalize: {norm_obs: false, norm_reward: true}
  n_envs: 16
  n_timesteps: 480000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128])
  n_steps: 256
  batch_size: 512
  n_epochs: 20
  gamma: 0.96
  gae_lambda: 0.9
  learning_rate: lin_2.5e-3
  ent_coef: 0.003

# The policy reads the planner's action values
LwmMaze-16x16-v0: &maze
  monitor_kwargs: dict(info_keywords=('level',))
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.PretrainCallback: {objective: grid, n_steps: 50000, n_updates: 1000, plan: true}
    - sb3_lwm.envs.MazeCurriculum
  n_envs: 32
  n_timesteps: 30000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=dict(pi=[], vf=[64]))
  n_steps: 16
  batch_size: 128
  gamma: 0.95
  gae_lambda: 0.8
  learning_rate: 0.01

LwmMaze-8x8-v0: *maze
LwmMaze-28x28-v0: *maze

Acrobot-v1:
  callback:
    - sb3_lwm.PretrainCallback: {objective: predictive, n_steps: 5000, n_updates: 1500}
  normalize: {norm_obs: false, norm_reward: true}
  n_envs: 16
  n_timesteps: 60000
  policy: MlpPolicy
  n_steps: 64
  batch_size: 128
  gae_lambda: 0.94
  learning_rate: 0.001

# Fine-tuned, because a random policy may never reach the states that a good policy visits
default:
  callback:
    - sb3_lwm.PretrainCallback: {objective: contrastive, n_steps: 10000, n_updates: 1000, frozen: false}
  normalize: {norm_obs: false, norm_reward: true}
  n_envs: 8
  n_timesteps: 1000000
  policy: MlpPolicy
  n_steps: 256
  batch_size: 128
