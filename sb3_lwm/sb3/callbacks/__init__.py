"""The callbacks that attach a world model or an intrinsic reward to an SB3 algorithm."""
