"""Everything that depends on the internals of SB3."""
