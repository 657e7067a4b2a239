"""How the runners of one job find each other, wait for each other and fail together."""
