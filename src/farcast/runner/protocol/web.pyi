from farcast.runner.shared.web import *  # noqa: F403
