"""Trains the digit classifier in this folder: python models/digits/train.py

Needs PyTorch and scikit-learn. The data is scikit-learn's copy of "Optical Recognition of
Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998; UCI Machine Learning Repository, CC BY 4.0).
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import primserve

FOLDER = Path(__file__).parent
EPOCHS, BATCH = 40, 64
DARKEST = 16  # a pixel counts the inked cells of a 4x4 block


def train(images: Any, labels: Any) -> dict[str, Any]:
    """Returns the weights of the network that model.json describes."""
    torch.manual_seed(0)
    nn = torch.nn
    named = {
        "conv1": nn.Conv2d(1, 16, 3, padding=1),
        "conv2": nn.Conv2d(16, 32, 3, padding=1),
        "dense": nn.Linear(32 * 4 * 4, 10),
    }
    conv1, conv2, dense = named.values()
    network = nn.Sequential(
        conv1, nn.ReLU(), conv2, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), dense
    )
    optimiser = torch.optim.AdamW(network.parameters(), lr=3e-3)
    x, y = torch.tensor(images) / DARKEST, torch.tensor(labels)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
            optimiser.step()
    return {name: value.numpy() for name, value in nn.ModuleDict(named).state_dict().items()}


def main() -> None:
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32)
    seen, held_out, seen_labels, labels = train_test_split(images, digits.target, random_state=0)
    (FOLDER / "weights.safetensors").write_bytes(safetensors.numpy.save(train(seen, seen_labels)))
    request = {"inputs": {"image": held_out[:1].astype(int).tolist()}}
    (FOLDER / "request.json").write_text(json.dumps(request) + "\n", encoding="utf-8")
    guesses = primserve.load(FOLDER).run({"image": held_out})["probabilities"].argmax(axis=1)
    print(f"{(guesses == labels).sum()} of {len(labels)} held-out digits are right")
    print(f"request.json shows a {labels[0]}")


if __name__ == "__main__":
    main()
