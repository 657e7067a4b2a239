"""Makes the launchers that scripts call work on every target: `srun`, `ssh`, `mpirun`, `accelerate`, `deepspeed`."""
