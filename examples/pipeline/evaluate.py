"""Writes the model's accuracy on the test set."""

import json
import sys
from pathlib import Path

import model

state, points = json.loads(Path(sys.argv[1]).read_text()), model.read(sys.argv[2])
right = sum((model.predict(state["weights"], features) > 0.5) == label for features, label in points)
report = {"epochs": state["epoch"], "accuracy": right / len(points)}
Path(sys.argv[3]).write_text(json.dumps(report) + "\n")
print(report)
