"""What creates jobs: sweeps, suites and the workers of a Ray head. None of them waits for a job."""
