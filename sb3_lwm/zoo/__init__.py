"""Everything that depends on the internals of the RL Zoo."""
