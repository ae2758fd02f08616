import numpy as np
import pytest

from primserve.tasks.entities import find_entities
from primserve.tasks.text import Span


def entities(tokens, tags, knows_words=True):
    """`tokens` is the text with a bar between its tokens. A space begins a word."""
    spans, text, tags = [], "", tags.split()
    for token in tokens.split("|"):
        spans.append(Span(len(text), len(text + token), (text + token).count(" ")))
        text += token
    labels = sorted(set(tags))
    scores = np.float32(
        [[(tag == each) / (1 + i) for each in labels] for i, tag in enumerate(tags)]
    )
    found = find_entities(text, spans, scores, labels, knows_words)
    assert all(text[each["start"] : each["end"]] == each["text"] for each in found)
    return found


@pytest.mark.parametrize(
    ("tokens", "tags", "expected"),
    [
        ("Ada| King| met| Bob| Eve", "B-P I-P O B-P B-P", "P:Ada King, P:Bob, P:Eve"),
        ("Ada| Rome| in| Peru", "I-P I-L O I-L", "P:Ada, L:Rome, L:Peru"),
        ("a| b| c| d| e", "B-X E-X I-X S-X U-Y-Z", "X:a b, X:c, X:d, Y-Z:e"),
        ("Love|lace| is", "B-P B-L O", "P:Lovelace"),
        ("big| red| X-ray", "ADJ ADJ X-RAY", "ADJ:big red, X-RAY:X-ray"),
        ("no| one", "O O", ""),
    ],
)
def test_words_are_grouped_by_their_first_tokens_tags(tokens, tags, expected):
    assert (
        ", ".join(f"{each['label']}:{each['text']}" for each in entities(tokens, tags)) == expected
    )


def test_a_score_is_the_mean_over_words():
    [found] = entities("Love|lace| King", "B-P O I-P")
    assert found["score"] == pytest.approx((1 + 1 / 3) / 2)


@pytest.mark.parametrize(
    ("tokens", "tags", "expected"),
    [("in| |Par|is|,", "O B-L O O O", "Paris"), ("我在|北京|工作", "O B-L O", "北京")],
)
def test_a_tokenizer_that_splits_only_at_spaces_does_not_widen_an_entity(tokens, tags, expected):
    assert [each["text"] for each in entities(tokens, tags, knows_words=False)] == [expected]
