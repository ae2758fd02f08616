import base64
import json
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from primserve import InputError
from primserve.formats.json_text import parse_json
from primserve.ledger import Charge
from primserve.tensors import json_spans, json_writer
from primserve.tensors.inputs import as_input
from primserve.tensors.json_reader import SHORT_TEXT, read_object
from primserve.tensors.json_spans import ArraySpan

PADDING = " " * SHORT_TEXT


def read(text):
    return read_object(text.encode() if isinstance(text, str) else text, 32, Charge())


def tensor(text, dtype="f32"):
    return as_input(read(text)["inputs"]["x"], dtype, Charge())


def holding(array_text):
    """A request whose tensor is long enough to be cut out."""
    return f'{{"inputs": {{"x": {array_text[0]}{PADDING}{array_text[1:]}}}}}'


@pytest.fixture(params=[1, 7, json_spans.PIECE])
def any_piece_size(request, monkeypatch):
    monkeypatch.setattr(json_spans, "PIECE", request.param)


def damage(nested, chance):
    """Wraps, unwraps, drops or moves an item somewhere in the lists."""
    while nested and isinstance(inner := chance.choice(nested), list) and chance.random() < 0.7:
        nested, outer = inner, nested
        if nested and chance.random() < 0.2 and isinstance(other := chance.choice(outer), list):
            other.append(nested.pop())
            return
    if nested:
        index = chance.randrange(len(nested))
        nested[index : index + 1] = chance.choice([[[nested[index]]], [1], [], [[]], [[1, 2]]])


def test_the_reader_agrees_with_json_and_numpy_on_what_is_rectangular(any_piece_size):
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        shape = chance.choices(range(4), weights=(1, 5, 5, 5), k=chance.randint(1, 4))
        values = np.arange(np.prod(shape)) * chance.choice([1, 0.5, np.nan])
        nested = values.reshape(shape).tolist()
        for _ in range(chance.randint(0, 2)):
            damage(nested, chance)
        text = holding(json.dumps(nested, indent=chance.choice([None, 1])))
        text = text.replace("NaN", chance.choice(["NaN", '"NaN"']))
        assert isinstance(read(text)["inputs"]["x"], ArraySpan)
        try:
            expected = np.array(nested, np.float32)
        except ValueError:
            with pytest.raises(InputError, match="rectangular"):
                tensor(text)
            outcomes.add("ragged")
        else:
            np.testing.assert_array_equal(tensor(text), expected, strict=True)
            outcomes.add("regular")
    assert outcomes == {"ragged", "regular"}


def test_the_reader_accepts_no_text_that_json_refuses(any_piece_size):
    chance, outcomes = random.Random(0), set()
    for _ in range(600):
        letters = list('[[1, -2.5], [true, "NaN"], [5e1, 6]]')
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(1, len(letters))
            letters[at : at + chance.randint(0, 2)] = chance.choices(
                '[],1"{}: ', k=chance.randint(0, 1)
            )
        text = holding("".join(letters))
        try:
            found = tensor(text)
        except InputError:
            outcomes.add("refused")
        else:
            np.testing.assert_array_equal(found, np.float32(json.loads(text)["inputs"]["x"]))
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize(
    "text",
    [
        holding("[1, 2,\n]"),
        holding("[[1, 2],\n [3 4]]"),
        holding("[1, 2]")[:-1] + ",\n}",
        holding("[1, 2]")[:-1] + "\n\n // note\n}",
        holding("[1, 2]")[:-1],
    ],
    ids=["comma", "no comma", "comma outside", "comment", "cut"],
)
def test_a_fault_in_a_long_text_is_placed_where_json_places_it(text):
    with pytest.raises(InputError) as expected:
        parse_json(text.encode(), InputError)
    with pytest.raises(InputError) as found:
        tensor(text)
    assert str(found.value) == str(expected.value)


def test_a_value_out_of_range_is_placed_in_the_whole_tensor():
    values = np.ones((300, 1000), int)
    values[250, 7] = 256
    with pytest.raises(InputError, match=r"got 256 at \[250, 7\]"):
        tensor(holding(json.dumps(values.tolist())), "u8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_long_text_in_any_encoding(encoding):
    assert tensor(holding("[1, 2]").encode(encoding)).tolist() == [1, 2]


@pytest.mark.parametrize("name", ["[", "]]", 'a": [1', "\\", "a:b", "{", "é" * 200_000], ids=len)
def test_text_beside_a_tensor_neither_confuses_nor_slows_the_reader(name):
    document = {"id": name, "inputs": {"x": [1] * 5000, name[:9]: [2] * 5000}, "more": [3] * 5000}
    found = read(json.dumps(document))
    assert all(isinstance(each, ArraySpan) for each in found["inputs"].values())
    arrays = {n: as_input(each, "s8", Charge()).tolist() for n, each in found["inputs"].items()}
    assert found | {"inputs": arrays} == document


def test_padding_is_no_part_of_the_limit_on_text():
    assert tensor(holding("[1]").rjust(10**7)).tolist() == [1]
    with pytest.raises(InputError, match="bytes outside its tensors"):
        read(json.dumps({"id": "a" * 10**7}))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"inputs": {"x": [0] * 20_000 + ["a" * 4000]}}),
        json.dumps({"inputs": {"x": [[0] * 20_000, {}, "a" * 4000]}}),
        json.dumps({"inputs": {"x": ["a" * 4000] + [0] * 20_000}}),
        json.dumps({"inputs": {"x": [[]] * 10**6}}),
        json.dumps({"inputs": {"x": [[], 0] * 10**5}}),
        json.dumps({"inputs": {"x": ["NaN"] * 10**5}}),
        json.dumps({"inputs": {"x": [0] * 10**6}}),
        json.dumps({"other": [[]] * 10**6}),
        json.dumps({"other": [{"a": ""}] * 10**5}),
        '{"inputs": {"x": ' + "[" * 10**6,
    ],
    ids=lambda text: f"{text[:28]} {len(text)}",
)
def test_reading_takes_no_more_than_is_charged_and_the_scratch_of_a_piece(text):
    data, charge = text.encode(), Charge()
    tracemalloc.start()
    try:
        with suppress(InputError):
            as_input(read_object(data, 32, charge).get("inputs", {}).get("x"), "f32", charge)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < charge.size + 2 * len(data) + 8 * 2**20


@pytest.mark.parametrize("escapes", [{}, {"/": "\\/"}, {"+": "\\u002b", "=": "\\u003d"}], ids=str)
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_a_long_file_in_base64(encode, escapes):
    content = random.Random(0).randbytes(400_000)
    text = json.dumps({"parameters": {"file:a": encode(content).decode()}})
    found = read(text.translate(str.maketrans(escapes)))["parameters"]["file:a"]
    assert found.decode_base64() == content


@pytest.mark.parametrize("shape", [(), (0,), (9, 0), (2, 30), (30, 2), (3, 1, 11), (2, 9, 0, 4)])
def test_an_array_is_written_alike_in_any_pieces(shape, monkeypatch):
    monkeypatch.setattr(json_writer, "PIECE_VALUES", 8)
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape[::-1]).T
    text = b"".join(json_writer.write_pieces({"a": [array, {}], "b": (1, 2)}))
    assert json.loads(text) == {"a": [array.tolist(), {}], "b": [1, 2]}
