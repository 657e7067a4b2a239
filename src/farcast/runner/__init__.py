"""Runs one job on one node. Standard library only, Python 3.8+.

The client sends this package to each node. There `agent` answers its requests, and `job.supervisor` outlives it. Every
import here is paid on every launch, so `typing` is imported only for the type checker, and rare paths import late.
"""
