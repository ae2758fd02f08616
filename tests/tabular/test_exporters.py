"""What skl2onnx and onnxmltools write, against ONNX Runtime."""

import numpy as np
import onnxmltools
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from onnxmltools.convert.common import data_types as booster_types
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from tests.support import normal
from tests.tabular.models import check_file, strings

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = normal(300, 6)
SCORE = X[:, 0] * X[:, 1] + X[:, 2]
CLASSES = {2: (SCORE > 0).astype(int), 3: np.digitize(SCORE, [-0.5, 0.5])}


def check_export(folder, exported, **inputs):
    (folder / "model.onnx").write_bytes(exported.SerializeToString())
    check_file(folder / "model.onnx", inputs)


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(7, min_samples_leaf=3, random_state=0),
        GradientBoostingClassifier(n_estimators=10, random_state=0),
        make_pipeline(StandardScaler(), SVC(probability=True, random_state=0)),
    ],
    ids=["forest", "boosting", "svm"],
)
def test_scikit_learn(tmp_path, model, classes):
    model.fit(X, strings(["no", "yes", "maybe"])[CLASSES[classes]])
    check_export(tmp_path, to_onnx(model, X), X=normal(50, 6))


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters_with_missing_values_and_categories(tmp_path, library, classes):
    x = np.where(X > 1.2, np.nan, X).astype(np.float32)
    x[:, 5] = (np.floor(SCORE * 3) * 7) % 11
    if library == "xgboost":
        model = XGBClassifier(n_estimators=10, n_jobs=1).fit(x, CLASSES[classes])
    else:
        model = LGBMClassifier(n_estimators=10, n_jobs=1, min_data_per_group=5, verbose=-1)
        model.fit(x, CLASSES[classes], categorical_feature=[5])
    types = [("x", booster_types.FloatTensorType([None, 6]))]
    exported = getattr(onnxmltools, f"convert_{library}")(model, initial_types=types)
    check_export(tmp_path, exported, x=x)


def test_a_table_with_columns_of_strings(tmp_path):
    town = strings(["Oslo", "Köln", "Lima", ""])[(X[:, 3:5] > 0) @ [1, 2]]
    columns = {"age": np.where(X[:, 0] > 1, np.nan, X[:, 0]), "town": town, "rank": CLASSES[3]}
    columns["size"] = strings(["S", "M"])[CLASSES[2]]
    steps = [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        ("towns", OneHotEncoder(handle_unknown="ignore"), ["town", "rank"]),
        ("sizes", OrdinalEncoder(), ["size"]),
    ]
    model = make_pipeline(ColumnTransformer(steps), LogisticRegression())
    model.fit(pd.DataFrame(columns), X[:, 3] + X[:, 0] > 0)
    kinds = {"f": FloatTensorType, "i": Int64TensorType, "O": StringTensorType}
    types = [(name, kinds[each.dtype.kind]([None, 1])) for name, each in columns.items()]
    town[0] = "Quito"
    inputs = {name: each[:, None] for name, each in columns.items()}
    check_export(tmp_path, to_onnx(model, initial_types=types), **inputs)


def test_tf_idf(tmp_path):
    words = np.random.default_rng(0).choice(["Good", "bad", "not", "so", "film,", "x2"], (80, 7))
    texts = strings([" ".join(row[: 1 + index % 7]) for index, row in enumerate(words)])
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    model.fit(texts, ["Good" in each for each in texts])
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}}
    exported = to_onnx(model, initial_types=[("x", StringTensorType([None, 1]))], options=options)
    check_export(tmp_path, exported, x=strings([*texts, "", "unheard of"])[:, None])
