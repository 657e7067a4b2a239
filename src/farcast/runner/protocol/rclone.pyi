from farcast.runner.shared.rclone import *  # noqa: F403
