"""The wire formats and stored formats that a client and a node both read."""

FORMAT = 1
"""Version of everything that a runner keeps in its folder on a node."""

PRIVATE = "farcast.private"
"""The secret that is for the runner and not for the job: `spec.Private`, as JSON. No variable can have this name."""

RENTED = "/var/opt/farcast/rented"
"""This file exists on a machine that Farcast has rented. Only there does a runner use `sudo`."""
