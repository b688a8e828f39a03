"""Evaluation of world models, and comparison of training runs."""
