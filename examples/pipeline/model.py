"""Logistic regression on a point's coordinates and their squares."""

import csv
import math


def read(path):
    with open(path, newline="") as file:
        rows = [[float(value) for value in row] for row in csv.reader(file)]
    return [([1, x, y, x * x, y * y], label) for x, y, label in rows]


def predict(weights, features):
    return 1 / (1 + math.exp(-sum(weight * features[n] for n, weight in enumerate(weights))))
