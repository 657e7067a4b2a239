"""What runs first in a Kubernetes pod."""
