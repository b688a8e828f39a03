"""Gradient steps on a world model, the pretraining loop and its cache."""
