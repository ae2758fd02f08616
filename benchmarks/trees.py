"""Tree ensembles against ONNX Runtime, as their libraries train and export them.

    python -m benchmarks.trees [--turns N] [--seconds S] [--threads N] [WORD...]

Prints a Markdown table. Words pick the models whose names contain one. Run nothing else meanwhile.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import options
from benchmarks.compare import TOLERANCE
from benchmarks.report import header, median_turn, ratio, row
from primserve.bench.compare import difference
from primserve.native import Array

FEATURES, TRAINING_ROWS, BATCHES = 30, 5000, (1, 1000)


def samples(rows: int, seed: int) -> tuple[Array, Array]:
    """Features, and a target that is rough enough for trees to grow to their full depth."""
    x = np.random.default_rng(seed).standard_normal((rows, FEATURES), np.float32)
    return x, np.sin(x[:, :10].sum(1)) + x[:, 0] * x[:, 10] + np.abs(x[:, 11:]).mean(1)


def _boosted(convert: str, model: Any, x: Array, y: Array) -> Any:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("x", FloatTensorType([None, FEATURES]))]
    return getattr(onnxmltools, convert)(model.fit(x, y), initial_types=types)


def _xgboost(x: Array, y: Array) -> Any:
    from xgboost import XGBRegressor

    model = XGBRegressor(n_estimators=500, max_depth=8, learning_rate=0.03, max_bin=32)
    return _boosted("convert_xgboost", model, x, y)


def _lightgbm(x: Array, y: Array) -> Any:
    from lightgbm import LGBMRegressor

    return _boosted("convert_lightgbm", LGBMRegressor(n_estimators=500, verbose=-1), x, y)


def _forest(x: Array, y: Array) -> Any:
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn.ensemble import RandomForestClassifier

    classes = np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75]))
    model = RandomForestClassifier(100, random_state=0).fit(x, classes)
    types = [("x", FloatTensorType([None, FEATURES]))]
    # A ZipMap would cost ONNX Runtime a dict for each row.
    return to_onnx(model, initial_types=types, options={"zipmap": False})


MODELS: dict[str, Callable[[Array, Array], Any]] = {
    "XGBoost, 500 trees of depth 8": _xgboost,
    "LightGBM, 500 trees of 31 leaves": _lightgbm,
    "random forest, 100 full trees, 4 classes": _forest,
}


def main() -> None:
    timing = options.parse(options.parser(__doc__, seconds=0.3), MODELS)
    entries = timing.entries("primserve", "onnxruntime")
    print(header("Model", "Rows", "primserve, µs", "ONNX Runtime", "Ratio", "Difference"))
    differences = []
    with TemporaryDirectory() as folder:
        for name in timing.names:
            path = Path(folder) / "model.onnx"
            path.write_bytes(MODELS[name](*samples(TRAINING_ROWS, 0)).SerializeToString())
            for rows in BATCHES:
                inputs = {"x": samples(rows, 1)[0]}
                ours, peer = timing.compare(path, inputs, entries)
                times = median_turn(zip(ours.turns, peer.turns, strict=True))
                # A tie between two classes may fall either way, so only the scores are compared.
                differences.append(difference(ours.outputs[-1:], peer.outputs[-1:]))
                cells = (*(f"{each * 1e6:.1f}" for each in times), f"{ratio(times):.2f}")
                print(row(name, rows, *cells, f"{differences[-1]:.0e}"), flush=True)
    print(f"\nprimserve {ours.version}, onnxruntime {peer.version}; {timing.threads} threads")
    if not np.max(differences) <= TOLERANCE:
        raise SystemExit(f"results differ from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
