from farcast.runner.shared.excerpts import *  # noqa: F403
