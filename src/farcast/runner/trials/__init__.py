"""Trial workers. A trial worker is a job that sets up once, and then runs trials of a sweep one after another."""
