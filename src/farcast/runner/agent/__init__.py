"""The agent: the process that answers a client's requests on a node, and ends with the connection."""
