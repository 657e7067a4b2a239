"""Pipelines: steps that are jobs or sweeps, each of which starts once those that it needs have succeeded."""
