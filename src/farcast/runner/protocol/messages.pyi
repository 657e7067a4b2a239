from farcast.runner.shared.messages import *  # noqa: F403
