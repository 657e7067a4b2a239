from farcast.runner.shared.filters import *  # noqa: F403
