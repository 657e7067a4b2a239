"""Builds a job's Python environment. A job that asks for none never imports this package.

A shared environment holds the job's dependencies, is built once for all jobs, and is never changed. Each workspace has
a layer on top of it, which takes the project itself and whatever the scripts install.
"""
