"""The node's resources: its hardware, the leases on it, processes, and samples of what a job uses."""
