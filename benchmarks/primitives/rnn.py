"""Recurrent layers. A case is the batch, hidden channels, steps, layers and directions."""

from benchmarks.primitives.suite import Suite

SINGLE = [
    f"{batch} {hidden} 32 1 1" for hidden in (128, 256, 512, 1024) for batch in (1, 4, 16, 64)
]
STACKED = [
    "1 256 64 1 2",
    "8 200 48 1 2",
    "32 512 24 1 2",
    "1 650 35 2 1",
    "20 650 35 2 1",
    "16 256 32 2 2",
]

SUITES = [Suite("LSTM inference", "rnn", SINGLE + STACKED)]
