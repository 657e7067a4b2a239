env_vars:
  OMP_NUM_THREADS: "1"

post_build_cmds:
  # Nodes that have both already keep their own.
  - pip install --quiet '{{ env["RAY_WHEELS"] | default("ray[default,tune]") }}' xgboost-cpu
