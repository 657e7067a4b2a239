"""The state machine of a job: observations, the pure `decide`, and the one writer of its record."""
