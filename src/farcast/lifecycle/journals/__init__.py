"""Reads what the runners of a job have written down: its logs, events, samples and trials."""
