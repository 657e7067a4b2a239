from farcast.runner.shared.releases import *  # noqa: F403
