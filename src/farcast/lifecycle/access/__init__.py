"""Reaches into a running job over the channel to its node: its terminal, its ports, and shells beside it."""
