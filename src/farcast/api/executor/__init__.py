"""Calls of Python functions as the trials of sweeps."""
