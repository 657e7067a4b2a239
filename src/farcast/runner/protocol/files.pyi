from farcast.runner.shared.files import *  # noqa: F403
