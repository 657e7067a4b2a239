"""The wire formats and stored formats that a client and a node both read.

`answers`, `environments`, `events` and `machine` hold only types, and a node never imports them. They evaluate their
annotations, which Python 3.8 cannot do, because annotations as text would cost the client 3 ms at every start.
"""

FORMAT = 1
"""Version of everything that a runner keeps in its folder on a node."""

PRIVATE = "farcast.private"
"""The secret that is for the runner and not for the job: `spec.Private`, as JSON. No variable can have this name."""

MANDATE = "farcast.mandate"
"""The secret that a controller's job has: `model.mandate.Mandate`, as JSON."""

PRIVATE_FILES = "private"
MANDATE_FILE, LOGIN_FILE = f"{PRIVATE_FILES}/mandate.json", f"{PRIVATE_FILES}/login.json"
"""In a controller's folder while it runs: its mandate, and the variables that its runner was started with."""

TEMPORARY = "temporary.json"
"""In a job's folder: the folders elsewhere that are removed when the job ends."""

RENTED = "/var/opt/farcast/rented"
"""This file exists on a machine that Farcast has rented. Only there does a runner use `sudo`."""

JOB_INPUTS = "job-inputs.json"
"""In a job's folder: what a client has found out, since submitting it, about its parts of other jobs' outputs."""

IMAGE_COMMAND = "FARCAST_IMAGE_COMMAND"
"""A job whose `run` names this variable gets the shell text that runs its image's own command in it."""
