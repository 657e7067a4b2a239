"""Sweeps. Each is a few jobs, its trial workers, which share its trials among themselves on the nodes."""
