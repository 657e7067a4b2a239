"""Writes points on two noisy rings: a shard for each node, and a test set."""

import csv
import math
import random
import sys
from pathlib import Path

random.seed(0)
for name, count in (("train-0.csv", 1000), ("train-1.csv", 1000), ("test.csv", 500)):
    with Path(sys.argv[1], name).open("w", newline="") as file:
        for _ in range(count):
            label, angle = random.randrange(2), random.uniform(0, 2 * math.pi)
            radius = random.gauss(1 + label, 0.25)
            csv.writer(file).writerow([radius * math.cos(angle), radius * math.sin(angle), label])
print("wrote two shards and a test set")
