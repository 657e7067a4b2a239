# Prepare data, train on two nodes, evaluate. The keys up here are defaults for every step.
name: rings
env: {EPOCHS: 40}

steps:
  prepare:
    run: python3 prepare.py "$FARCAST_OUTPUT_DIR"
    reuse: [prepare.py] # Skipped for as long as this file and the settings stay the same.

  train:
    nodes: 2
    inputs: {data: step://prepare}
    retry: 3 # If a node is lost, it goes on from its checkpoint.
    stall_timeout: 10m
    run: python3 train.py data "$FARCAST_OUTPUT_DIR"

  evaluate:
    inputs:
      test.csv: step://prepare/test.csv
      model.json: step://train/model.json
    outputs: {report.json: ./results}
    run: python3 evaluate.py model.json test.csv report.json
