"""The one loop: which jobs, groups and rentals are due, and when to look at them again."""
