"""One job on one node: its start, its supervisor, its workspace, its end, and what it leaves behind."""
