"""Requests are merged only if they are the kind that the batching proof speaks of."""

import asyncio

import numpy as np

from tests.api.test_optional_inputs import AFFINE
from tests.harness import save
from tests.serving.test_scheduler import Bench, in_a_loop, rows
from tests.support import network, op


async def run_together(folder, description, requests):
    """The shape of the first input in each run, and each request's result."""
    bench = Bench(save(folder / "m", description).parent)
    await bench.start("m")
    await bench.occupy()
    tasks = []
    for inputs in requests:
        given = inputs | bench.served.model.defaults if "gain" in inputs else inputs
        bench.served.price(bench.served.model, tuple(each.shape for each in given.values()))
        tasks.append(asyncio.create_task(bench.infer("m", inputs)))
        await asyncio.sleep(0)
    results = await bench.finish(tasks)
    return bench.runs, [each["y"].tolist() for each in results]


@in_a_loop
async def test_inputs_with_unlike_numbers_of_rows_run_alone(tmp_path):
    description = network({"a": ["m", 1], "b": ["n", 1]}, op("Add", "a b"))
    counts = [(2, 2), (2, 1), (1, 3), (3, 3), (2, 1)]
    requests = [{"a": rows(m, 1), "b": rows(n, 1, start=10 * m)} for m, n in counts]
    runs, results = await run_together(tmp_path, description, requests)
    assert runs == [(5, 1), (2, 1), (1, 1), (2, 1)]
    assert results == [(each["a"] + each["b"]).tolist() for each in requests]


@in_a_loop
async def test_a_request_that_replaces_a_default_runs_alone(tmp_path):
    x = rows(1, 1, start=3)
    gains = [{"gain": np.array(each, np.float32)} for each in (5, 6)]
    requests = [{"x": x}, {"x": x, **gains[0]}, {"x": x}, {"x": x, **gains[1]}]
    runs, results = await run_together(tmp_path, AFFINE, requests)
    assert runs == [(2, 1), (1, 1), (1, 1)]
    assert results == [[[7]], [[16]], [[7]], [[19]]]
