# SB3's default SAC, trained in a world model that is refitted online. It takes over by 50k steps; pass -n to train on.
default:
  callback: sb3_lwm.ImaginationCallback
  n_timesteps: 25000
  policy: MlpPolicy
