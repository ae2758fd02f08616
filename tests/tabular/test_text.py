"""Operators on strings, and TF-IDF pipelines, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import primserve
from primserve.ledger import OverBudgetError, ledger
from tests.support import load_network, network, op
from tests.tabular.models import check, one_node, run, save_model, strings

TEXTS = strings(["the cat, the Cat sat", "", "naïve  café; a_b 42", "cat sat the cat", "a"])

TOKENIZERS = [
    {"tokenexp": "[a-zA-Z0-9_]+"},
    {"tokenexp": "[a-z]+", "mincharnum": 3},
    {"tokenexp": r"\pL\pL+", "mark": 1},
    {"tokenexp": "c|cat|at t", "mincharnum": 2},
    {"tokenexp": "."},
    {"tokenexp": "a*"},
    {"separators": [" ", "[,;]"]},
    {"separators": [" +", "a"], "mincharnum": 2, "mark": 1},
    {"separators": [""]},
]


def tokenizer(**attributes):
    return one_node("Tokenizer", **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)


@pytest.mark.parametrize("attributes", TOKENIZERS)
def test_tokenizer(tmp_path, attributes):
    check(tmp_path, tokenizer(**attributes), merges=False, x=TEXTS)


def vectorizer(**changes):
    attributes = {
        "pool_strings": ["the", "cat", "a", "the", "cat", "cat", "sat", "the", "cat", "sat"],
        "ngram_counts": [0, 3, 7],
        "ngram_indexes": [5, 0, 1, 2, 3, 4],
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0, 6.0],
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "mode": "TF",
    }
    return one_node("TfIdfVectorizer", **attributes | changes)


def pipeline(cutting=TOKENIZERS[0], **counting):
    def compute(b, x):
        lower = b.StringNormalizer(b.Reshape(x, [-1]), case_change_action="LOWER", locale="C.UTF-8")
        return vectorizer(**counting)(b, b.Flatten(tokenizer(**cutting)(b, lower)))

    return compute


@pytest.mark.parametrize(
    "counting",
    [
        {},
        {"mode": "IDF"},
        {"mode": "TFIDF", "max_skip_count": 2},
        {"min_gram_length": 2, "max_gram_length": 2},
    ],
)
@pytest.mark.parametrize("cutting", [TOKENIZERS[0], TOKENIZERS[6]])
def test_tf_idf_pipelines_merge(tmp_path, cutting, counting):
    check(tmp_path, pipeline(cutting, **counting), x=TEXTS[:, None])


def test_counts_are_priced_and_can_be_cancelled(tmp_path):
    wide = pipeline(ngram_indexes=[9999, 0, 1, 2, 3, 4])
    model = primserve.load(save_model(tmp_path, wide, {"x": TEXTS}))
    assert model.memory_needed({"x": [100]}) >= 100 * 10_000 * 4
    with pytest.raises(ZeroDivisionError):
        model.run({"x": TEXTS}, checkpoint=lambda: 1 / 0)


def test_a_pipeline_that_counts_its_padding_does_not_merge(tmp_path):
    compute = pipeline(TOKENIZERS[0] | {"pad_value": "a"})
    check(tmp_path, compute, merges=False, x=TEXTS)
    assert primserve.load(tmp_path / "model.onnx").batching_obstacle


@pytest.mark.parametrize(
    ("compute", "merges"),
    [
        (lambda b, x: b.StringConcat(x, strings(["-ß"])), True),
        (lambda b, x: b.Equal(x, strings(["a"])), True),
        (lambda b, x: b.Where(b.Equal(x, strings("")), strings(["none"]), x), True),
        (lambda b, x: b.Concat(*[b.Unsqueeze(x, [1])] * 2, axis=1), True),
        (one_node("RegexFullMatch", pattern=r"(\pL+ ?)*"), True),
        (one_node("StringSplit", 2), False),
        (one_node("StringSplit", 2, delimiter="cat", maxsplit=1), False),
        (one_node("StringNormalizer", stopwords=["A"], locale="C.UTF-8"), False),
    ],
)
def test_operators_on_strings(tmp_path, compute, merges):
    check(tmp_path, compute, merges=merges, x=TEXTS[[0, 2, 3, 4]])


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.float32([0.1, 1e10, -0.0, 3, np.nan, -np.inf]), TensorProto.STRING),
        (np.int64([-(2**63), 7]), TensorProto.STRING),
        (np.array([True, False]), TensorProto.STRING),
        (strings(["0.1", "1e-3", " -7", "NaN", "-INF"]), TensorProto.FLOAT),
        (strings(["0.1", "1e300"]), TensorProto.DOUBLE),
        (strings(["9007199254740993", "-2", "100.5"]), TensorProto.INT64),
        (strings(["300", "-2"]), TensorProto.INT8),
    ],
)
def test_casts(tmp_path, x, to):
    check(tmp_path, one_node("Cast", to=to), tolerance=0, x=x)


@pytest.mark.parametrize("text", ["", "ten", "1e99", "nan"])
def test_a_string_that_is_no_integer_fails_the_run(tmp_path, text):
    with pytest.raises(primserve.InputError, match=f"a number that fits s64, got '{text}'"):
        run(tmp_path, one_node("Cast", to=TensorProto.INT64), x=strings(["1", text]))


def test_no_text_makes_a_pattern_backtrack(tmp_path):
    """A matcher that backtracks would take 2^10000 steps."""
    (found,) = run(
        tmp_path, one_node("RegexFullMatch", pattern="(a+)+"), x=strings(["a" * 10_000 + "b"])
    )
    assert found.tolist() == [False]


def test_a_bad_pattern_is_refused_at_load(tmp_path):
    for compute in (one_node("RegexFullMatch", pattern="(a"), tokenizer(tokenexp="(a")):
        with pytest.raises(primserve.ModelError, match=r"the pattern '\(a' is not valid: missing"):
            primserve.load(save_model(tmp_path, compute, {"x": TEXTS}))


def test_padding_is_charged_before_it_is_made(tmp_path):
    x = strings(["a " * 20_000, *[""] * 20_000])
    model = primserve.load(save_model(tmp_path, one_node("StringSplit", 2), {"x": x}))
    ledger.budget = ledger.used + 50 * 2**20
    with pytest.raises(OverBudgetError):
        model.run({"x": x})


@pytest.mark.parametrize(
    "statement", [op("Multiply", "x x"), op("TypeCast", "x", dtype="f32"), op("TopK", "x", k=1)]
)
def test_arithmetic_on_strings_is_refused(tmp_path, statement):
    with pytest.raises(primserve.UnsupportedError, match="does not work on strings"):
        load_network(tmp_path, network({"x": ("string", [2])}, statement))


def test_raw_bytes_never_pass_for_strings(tmp_path):
    def with_raw_strings(b, x):
        raw = TensorProto(name="raw", data_type=TensorProto.STRING, dims=[1], raw_data=b"A" * 8)
        b.initializers.append(raw)
        return b.Equal(x, "raw")

    with pytest.raises(primserve.ModelError, match="strings cannot be stored as raw bytes"):
        run(tmp_path, with_raw_strings, x=TEXTS)


@pytest.fixture
def echo(tmp_path):
    description = network(
        {"x": ("string", ["rows", "n"])}, op("Concat", "x end", axis=0), end=strings([["é"]])
    )
    return load_network(tmp_path, description)


@pytest.mark.parametrize(
    "given",
    [[["añ\0b"]], np.array([["añ\0b"]]), np.array([["añ\0b".encode()]]), strings([["añ\0b"]])],
)
def test_python_takes_strings_in_any_form(echo, given):
    found = echo.run({"x": given})["y"]
    assert found.dtype == object
    assert found.tolist() == [["añ\0b"], ["é"]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([["a"], [None]], r"expected strings, got None at \[1, 0\]"),
        (np.ones((1, 1)), r"expected strings, got 1.0 at \[0, 0\]"),
        ([["a"], ["b", "c"]], "expected a rectangular array of strings"),
        ([["a"], [b"\xff"]], r"the string at \[1, 0\] is not valid UTF-8"),
        ([["\ud800"]], r"the string at \[0, 0\] is not valid UTF-8"),
    ],
)
def test_python_refuses_what_is_no_string(echo, given, message):
    with pytest.raises(primserve.InputError, match=message):
        echo.run({"x": given})
