"""Made-up inputs of a decoder, whose lengths and page tables must agree with each other."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.runtime.decoder_inputs import KV_CACHE, step_inputs
from primserve.runtime.samples import Sampler, Sizes

# Two sequences that each cross the end of a page.
_TRIAL_SEQUENCES, _TRIAL_LENGTH = 2, PAGE_TOKENS + 8


class DecoderSampler(Sampler):
    """A plain sample is a step that ends in the last page of its tables. A trial has no past."""

    def plain_sizes(self, given: Sizes) -> Sizes:
        return self._sizes(given, 1, 1)

    def trial_sizes(self, given: Sizes) -> Iterator[Sizes]:
        yield self._sizes(given, _TRIAL_SEQUENCES, _TRIAL_LENGTH)

    def ones(self, sizes: Sizes) -> dict[str, Any]:
        return self._consistent(super().ones(sizes), has_past=True)

    def random(self, sizes: Sizes, positive: bool = False, integer: int = 1) -> dict[str, Any]:
        return self._consistent(super().random(sizes, positive, integer), has_past=False)

    def _sizes(self, given: Sizes, usual_sequences: int, usual_length: int) -> Sizes:
        def choose(name: str, axis: int, usual: int, least: int) -> int:
            dim = str(self._shapes[name][axis])
            if sizes.setdefault(dim, max(usual, least)) < least:
                raise InputError(f"dimension {dim!r}: expected at least {least}, got {sizes[dim]}")
            return sizes[dim]

        self._start(1, 1, given)  # which checks the names
        sizes = dict(given)
        most = given.get(str(self._shapes["input_ids"][0]), usual_sequences)
        sequences = choose("lengths", 0, min(usual_sequences, most), 1)
        tokens = choose("input_ids", 0, sequences * usual_length, sequences)
        choose("logit_rows", 0, sequences, 0)
        table_length = choose("page_tables", 1, 0, -(-tokens // (sequences * PAGE_TOKENS)))
        choose(KV_CACHE, 0, 0, sequences * table_length)
        return sizes

    def _consistent(self, arrays: dict[str, Any], has_past: bool) -> dict[str, Any]:
        tokens, tables = arrays["input_ids"], arrays["page_tables"]
        sequences, table_length = tables.shape
        lengths = [len(part) for part in np.array_split(tokens, sequences)]
        past = max(table_length * PAGE_TOKENS - max(*lengths, PAGE_TOKENS), 0) * has_past
        tables.flat[:] = np.arange(tables.size)
        ends = np.resize(np.cumsum(lengths) - 1, arrays["logit_rows"].shape).tolist()
        return step_inputs(tokens, lengths, [past] * sequences, tables, ends, arrays[KV_CACHE])
