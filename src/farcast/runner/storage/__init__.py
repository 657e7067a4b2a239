"""Farcast's folder on a node, and the files that go into and out of a job: inputs, logs and outputs."""
