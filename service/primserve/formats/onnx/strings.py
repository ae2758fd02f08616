"""Operators on strings, and the ones that text pipelines are made of."""

from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.maths import minimum, multiply
from primserve.formats.onnx.node import Node, converts
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.ops.host import base_op
from primserve.graph.ops.layout import StaticReshape, reshape
from primserve.graph.ops.strings import ChangeCase, ConcatStrings, DropStopWords, MatchPattern
from primserve.graph.ops.tokens import (
    CountNGrams,
    CountTextNGrams,
    SplitStrings,
    Tokenize,
    Tokenizer,
)
from primserve.graph.tensor import Tensor, apply, apply_all, constant
from primserve.ledger import ledger


@converts("StringConcat")
def _concat(node: Node) -> Tensor:
    return apply(ConcatStrings(), node[0], node[1])


@converts("RegexFullMatch")
def _full_match(node: Node) -> Tensor:
    return apply(MatchPattern(node.attribute("pattern", "")), node[0])


@converts("StringSplit")
def _split(node: Node) -> tuple[Tensor, ...]:
    delimiter, most = node.attribute("delimiter", ""), node.attribute("maxsplit", -1)
    return apply_all(SplitStrings(delimiter, most, prefix=node.new_prefix()), node[0])


@converts("StringNormalizer")
def _normalizer(node: Node) -> Tensor:
    node.ignore("locale")  # cases change as they do in Python, where the model was trained
    x, ignore_case = node.ranked(0, 1, 2), not node.flag("is_case_sensitive")
    node.check.that(x.dtype == "string", f"expected strings, got {x}")
    if words := node.attribute("stopwords", (), "STRINGS"):
        op = DropStopWords(words, ignore_case, prefix=node.new_prefix())
        kept = apply(op, reshape(x, x.shape[-1:]))
        x = reshape(kept, (1, *kept.shape)[-x.rank :])
    action = node.choice("case_change_action", "NONE", "LOWER", "UPPER")
    return x if action == "NONE" else apply(ChangeCase(action.lower()), x)


@converts("com.microsoft.Tokenizer")
def _tokenizer(node: Node) -> Tensor:
    pattern, separators = (
        node.attribute("tokenexp", ""),
        node.attribute("separators", (), "STRINGS"),
    )
    node.check.that(pattern or separators, "expected either tokenexp or separators")
    op = Tokenize(
        pad=node.attribute("pad_value", ""),
        pattern=pattern,
        separators=() if separators == ("",) else separators,
        shortest=node.attribute("mincharnum", 1),
        mark=node.flag("mark"),
        prefix=node.new_prefix(),
    )
    return apply(op, node.ranked(0, 1, 2))


def _pool(node: Node, is_text: bool) -> dict[str, Any]:
    """The attributes of `CountNGrams`. The pool lists all n-grams of 1 token, then of 2, and on."""
    strings, numbers = (
        node.attribute("pool_strings", (), "STRINGS"),
        node.attribute("pool_int64s", ()),
    )
    pool, starts = strings if is_text else numbers, node.attribute("ngram_counts", ())
    ngrams = []
    for length, (start, end) in enumerate(pairwise((*starts, len(pool))), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ModelError(f"ngram_counts do not fit a pool of {len(pool)} for {node[0]}")
        ngrams += [pool[at : at + length] for at in range(start, end, length)]
    columns = node.attribute("ngram_indexes", ())
    node.check.equal("the number of ngram_indexes", len(columns), len(ngrams))
    node.check.at_least("each of ngram_indexes", min(columns, default=0), 0)
    least, most = node.attribute("min_gram_length", 1), node.attribute("max_gram_length", 1)
    used = [index for index, ngram in enumerate(ngrams) if least <= len(ngram) <= most]
    return {
        "ngrams": tuple(ngrams[index] for index in used),
        "columns": tuple(columns[index] for index in used),
        "width": max(columns, default=0) + 1,
        "most_skipped": node.attribute("max_skip_count", 0),
    }


def _counted(rows: Tensor, pool: dict[str, Any]) -> Tensor:
    """Goes back to the texts if it can, so that no row depends on the longest of its batch."""
    tokens = rows
    while isinstance(tokens.op, StaticReshape):
        (tokens,) = tokens.inputs
    op = base_op(tokens)
    if (
        not isinstance(op, Tokenize)
        or rows.shape[1] != tokens.shape[-1]
        or any(op.pad in ngram for ngram in pool["ngrams"])
    ):
        return apply(CountNGrams(**pool), rows)
    cutting = {field.name: getattr(op, field.name) for field in fields(Tokenizer)}
    return apply(CountTextNGrams(**pool, **cutting), reshape(tokens.inputs[0], rows.shape[:1]))


def drop_unused_tokenizers(graph: Graph) -> None:
    """One that `_counted` went around would still seem to make a size for the whole batch."""
    tokenizers = {each for each in graph.binders if isinstance(base_op(each), Tokenize)}
    if tokenizers:
        used = sizes_in(replace(graph, binders=[b for b in graph.binders if b not in tokenizers]))
        unused = {each for each in tokenizers if used.isdisjoint(sizes_in(each.shape[-1]))}
        graph.binders = [each for each in graph.binders if each not in unused]


@converts("TfIdfVectorizer")
def _tf_idf(node: Node) -> Tensor:
    x, mode = node.ranked(0, 1, 2), node.choice("mode", "TF", "IDF", "TFIDF")
    pool = _pool(node, x.dtype == "string")
    counts = _counted(reshape(x, (1, *x.shape)[-2:]), pool)
    y = minimum(counts, 1) if mode == "IDF" else counts
    if (weights := node.attribute("weights", (), "FLOATS")) and mode != "TF":
        columns = node.attribute("ngram_indexes", ())
        node.check.equal("the number of weights", len(weights), len(columns))
        node.check.that(len(set(columns)) == len(columns), "weighted n-grams share a column")
        scales = ledger.array(pool["width"] * 4, np.ones, pool["width"], np.float32)
        scales[[*columns]] = weights
        y = multiply(y, constant(scales))
    return reshape(y, y.shape[-x.rank :])
