"""What is done for a job: submit, relaunch, collect, release, notify. Each may be repeated, and none calls the loop."""
