"""The tensors that a decoder's graph takes for one step."""

from collections.abc import Collection, Sequence

import numpy as np

from primserve.native import Array

KV_CACHE, LOGITS = "kv_cache", "logits"
_NAMES = ("input_ids", "lengths", "past_lengths", "page_tables", "logit_rows", KV_CACHE)


def is_decoder(inputs: Collection[str]) -> bool:
    return {*inputs} == {*_NAMES}


def step_inputs(
    tokens: Array,
    lengths: Sequence[int],
    past_lengths: Sequence[int],
    page_tables: Array,
    logit_rows: Sequence[int],
    kv_cache: Array,
) -> dict[str, Array]:
    """`tokens` are the new ones of all sequences, end to end."""
    return {
        "input_ids": tokens,
        "lengths": np.array(lengths, np.int32),
        "past_lengths": np.array(past_lengths, np.int32),
        "page_tables": page_tables,
        "logit_rows": np.array(logit_rows, np.int32),
        KV_CACHE: kv_cache,
    }
