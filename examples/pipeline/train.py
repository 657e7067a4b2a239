"""Data-parallel training with the standard library alone. With PyTorch, `torchrun train.py` does the linking."""

import json
import os
import sys
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import model

RANK, NODES = int(os.environ["FARCAST_NODE_RANK"]), int(os.environ["FARCAST_NUM_NODES"])
ADDRESS, KEY = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), os.environ["FARCAST_JOB_ID"].encode()


def connect():
    """Returns rank 0's links to the other nodes, or another node's link to rank 0."""
    if RANK == 0:
        with Listener(ADDRESS, authkey=KEY) as listener:
            return [listener.accept() for _ in range(NODES - 1)]
    while True:
        try:
            return [Client(ADDRESS, authkey=KEY)]
        except ConnectionRefusedError:
            time.sleep(0.1)


def gradient(weights, points):
    errors = [(model.predict(weights, features) - label, features) for features, label in points]
    return [sum(error * features[n] for error, features in errors) / len(points) for n in range(len(weights))]


points, links = model.read(Path(sys.argv[1], f"train-{RANK}.csv")), connect()
if RANK:
    while weights := json.loads(links[0].recv_bytes()):
        links[0].send_bytes(json.dumps(gradient(weights, points)).encode())
    sys.exit()

checkpoint = Path(sys.argv[2], "model.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"epoch": 0, "weights": [0.0] * 5}
print(f"starting after epoch {state['epoch']} on {NODES} nodes")
for epoch in range(state["epoch"] + 1, int(os.environ["EPOCHS"]) + 1):
    for link in links:
        link.send_bytes(json.dumps(state["weights"]).encode())
    gradients = [gradient(state["weights"], points), *(json.loads(link.recv_bytes()) for link in links)]
    weights = [weight - sum(each[n] for each in gradients) / NODES for n, weight in enumerate(state["weights"])]
    state = {"epoch": epoch, "weights": weights}
    checkpoint.with_suffix(".new").write_text(json.dumps(state))
    checkpoint.with_suffix(".new").replace(checkpoint)
    print(f"epoch {epoch}")
    time.sleep(float(os.environ.get("PAUSE", "0")))
for link in links:
    link.send_bytes(b"null")
