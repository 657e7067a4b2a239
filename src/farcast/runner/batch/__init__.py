"""Slurm and PBS. `login_requests` runs on the login node, `head` in the batch script, `node` on compute nodes."""
