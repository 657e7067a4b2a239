"""Slurm and PBS. `control` works on the login node, `head` in the batch script, and `node` on each compute node."""
