"""Suites: many tests, each a job, on as few clusters as will do."""
