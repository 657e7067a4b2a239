"""The target type `ray`: an existing Ray cluster, reached through its dashboard."""
