"""Loads and runs each oneDNN Graph JSON file under a folder: python -m tests.onednn.run FOLDER

With `--onednn PREFIX`, it compares their values with those of the oneDNN installed there.
"""

import argparse
import json
import os
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import primserve
from primserve.bench.compare import difference
from primserve.native import DTYPES, FLOATS
from tests.onednn.oracle import DeclinedError, OneDNN

# The inputs of these ops that must be positive.
POSITIVE = {
    "BatchNormInference": [4],
    "BatchNormTrainingBackward": [3],
    "Divide": [1],
    "DynamicQuantize": [1],
    "LayerNormBackward": [3],
    "Log": [0],
    "Reciprocal": [0],
}


def random_inputs(model, document):
    def read_by(places):
        return {
            str(op["inputs"][i]["id"])
            for op in document["graph"]
            for i in places.get(op["kind"], [])
        }

    random, inputs = np.random.default_rng(0), {}
    for info in model.inputs:
        if info.dtype not in FLOATS:
            values = random.integers(
                0 if info.dtype in ("u8", "boolean") else -8,
                2 if info.dtype == "boolean" else 9,
                info.shape,
            )
        elif info.name in read_by({"ReduceProd": [0]}):
            values = random.uniform(0.99, 1.01, info.shape)
        elif info.name in read_by(POSITIVE):
            values = random.uniform(0.5, 2, info.shape)
        else:
            values = random.standard_normal(info.shape)
        inputs[info.name] = np.asarray(values).astype(DTYPES[info.dtype])
    return inputs


def disagreement(document, found, expected):
    """Sums in another order may tip a rounding, to an integer or to a narrow float."""
    types = {each["dtype"] for op in document["graph"] for each in op["outputs"]}
    steps = [2 * float(ml_dtypes.finfo(DTYPES[each]).eps) for each in types & {"bf16", "f16"}]
    if found.dtype.kind in "iu":
        apart = np.abs(found.astype(int) - expected)
        return (
            ""
            if apart.max() <= 1 and apart.mean() < 0.01
            else f"{apart.mean():.1%} differ, by up to {apart.max()}"
        )
    share = difference([found], [expected])
    return "" if share <= max([2e-5, *steps]) else f"differs by {share:.1e}"


def outcome(path, onednn):
    document = json.loads(path.read_text())
    try:
        model = primserve.load(path)
        inputs = random_inputs(model, document)
        outputs = model.run(inputs)
        expected = onednn and onednn.run(document, inputs)
    except primserve.Error as error:
        return "FAILED", str(error)
    except DeclinedError as error:
        return "ran, but oneDNN declined", str(error)
    if not expected:
        return "ran", ""
    faults = [disagreement(document, found, expected[name]) for name, found in outputs.items()]
    return (
        ("FAILED", "; ".join(filter(None, faults))) if any(faults) else ("agreed with oneDNN", "")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--onednn", metavar="PREFIX", type=Path)
    options, counts = parser.parse_args(), Counter()
    if options.onednn and "LD_PRELOAD" not in os.environ:
        # Its C++ library is newer than the system's, which is loaded by now.
        preload = {"LD_PRELOAD": str(options.onednn.resolve() / "lib/libstdc++.so.6")}
        os.execve(sys.executable, sys.orig_argv, os.environ | preload)
    onednn = options.onednn and OneDNN(options.onednn)
    for path in sorted(options.folder.rglob("*.json")):
        kind, detail = outcome(path, onednn)
        counts[kind] += 1
        if detail:
            print(f"{path.relative_to(options.folder)}: {kind}: {detail}")
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "no graphs found")
    sys.exit(not counts or "FAILED" in counts)


if __name__ == "__main__":
    main()
