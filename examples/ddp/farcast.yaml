# Data-parallel training on two nodes, on the CPU. torchrun finds its rank and its peers in the environment.
name: ddp
nodes: 2
outputs:
  checkpoints: ./results
dependencies: [torch, numpy]
run: torchrun train.py
timeout: 30m
