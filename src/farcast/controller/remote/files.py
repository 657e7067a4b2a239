"""The names that the client and a controller agree on."""

SEED, PACKAGES, CATALOG = "seed", "packages", "catalog"
"""In the controller's workspace: the records of its work, Farcast itself, and a catalog of prices that is no URL."""

PROGRESS = "progress.zip"
"""In its job's folder: the latest copy of its records. It appears once the controller has taken the work on."""

CANCEL = "cancel-"
"""In its job's folder, followed by an id: the user has cancelled that job or group."""

HANDED_BACK = ("state.db", "jobs", "rentals", "ssh", "kept")
"""The parts of its home that are its outputs."""
