"""The names that a sweep's client, its trial workers and its scripts agree on."""

TABLE = ".farcast-sweep/trials.json"
"""In the workspace: `{format, trials}`, where a trial is its number, its variables, and its `run` or null."""

RECORDS = "trials.jsonl"
"""In the first node's job folder: a line when a trial starts, and another when it ends."""

UNFINISHED = "unfinished"
"""The cause with which a trial worker gives its allocation back, to go on in another."""

CANCEL = "cancel-trial-"
"""With a trial's number, a file in the first node's job folder: that trial is to stop, or not to start."""

LATEST = "latest.json"
"""In the first node's job folder: `{format, number, attempt, metrics}`, the metrics of the running trial so far."""
