"""The loop as a job of its own, on a machine that stays on, and how the client hands work to it and takes it back."""
