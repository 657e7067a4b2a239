"""Lets a client into a running job: the terminal of its script, and shells beside it. Imported only when needed."""
