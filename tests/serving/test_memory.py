"""The memory budget: what is charged to it, what makes room, and that memory returns."""

import asyncio
import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from primserve import Error
from primserve.ledger import Charge, OverBudgetError, ledger
from primserve.runtime.workspaces import workspaces
from primserve.serving.core import Core
from primserve.serving.memory import default_budget
from primserve.serving.scheduler import Request
from primserve.serving.settings import GIB, MIB, Settings
from tests.harness import HEAVY, Server, eventually, network, refusal, save
from tests.support import op


def save_filled(folder, value, rows=1024):
    """Its weights are `rows` by 1024, and all are `value`."""
    save(folder, network([op("MatMul", "x w", "y")], shape=("batch", rows)) | {"weights": "w"})
    safetensors.numpy.save_file({"w": np.full((rows, 1024), value, np.float32)}, folder / "w")


def core_with(room, folder, **settings):
    """`room` is counted from what other tests have left in this process's ledger."""
    gc.collect()
    workspaces.evict()
    return Core([folder], Settings(memory_budget=ledger.used + room, **settings))


async def ask(core, name, x):
    with core.begin(name, "") as inference:
        await inference.lease()
        return (await inference.run(Request({"x": x})))["y"]


def residents(core):
    return [served.name for served in core.repository.served() if served.resident]


def process_memory(server, field):
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/a/b", {"a/memory.max": GIB, "a/b/memory.max": "max", "memory.max": 2 * GIB}),
        ("0::/outside/the/container", {"memory.max": GIB}),
        ("5:cpu:/\n4:memory:/a", {"memory/a/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_default_budget_is_a_share_of_the_cgroups_limit(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert default_budget(tmp_path) == (1024 - 128) * MIB * 3 // 4
    assert default_budget(tmp_path / "no cgroups") > default_budget(tmp_path)


def test_an_array_is_charged_once_until_its_last_view_is_gone():
    gc.collect()
    before = ledger.used
    array = ledger.array(MIB, np.empty, MIB, np.uint8)
    view = ledger.array(MIB, array.reshape, 1024, 1024)[:1]
    del array
    assert ledger.used == before + MIB
    del view
    assert ledger.used == before


def test_a_charge_is_refused_or_waits_for_room():
    async def scenario():
        waiting = asyncio.create_task((late := Charge()).reserve(GIB))
        await asyncio.sleep(0)
        assert not waiting.done()
        held.release()
        await waiting
        assert late.size == GIB

    ledger.budget = ledger.used + GIB
    held = Charge(GIB)
    for size, permanent in ((GIB, False), (ledger.budget + 1, True)):
        with pytest.raises(OverBudgetError, match="--memory-budget") as refused:
            Charge(size)
        assert refused.value.permanent == permanent
    asyncio.run(scenario())


def test_the_least_recently_used_model_that_no_request_holds_makes_room(tmp_path):
    async def scenario():
        await core.repository.load_all()
        assert (residents(core), core.why_not_ready()) == (["a", "b", "c"], None)
        assert core.repository.find("d").inputs["x"].shape == ("batch", 1024)
        with core.begin("a", "") as holder:
            await holder.lease()
            await ask(core, "b", x)
            assert set((await ask(core, "d", x)).flat) == {4 * 1024}
            assert residents(core) == ["a", "b", "d"]
        assert set((await ask(core, "c", x)).flat) == {3 * 1024}
        assert residents(core) == ["a", "c", "d"]

    for value, name in enumerate("abcd", start=1):
        save_filled(tmp_path / name, value)
    # Three models of 4 MiB, and as much again while one loads.
    core, x = core_with(18 * MIB, tmp_path), np.ones((1, 1024), np.float32)
    asyncio.run(scenario())


def test_steady_traffic_keeps_no_model_out(tmp_path):
    async def keep_asking():
        while not newcomer.done():
            with core.begin("a", "") as inference:
                await inference.lease()
                await asyncio.sleep(0.02)

    async def scenario():
        nonlocal newcomer
        await core.repository.load_all()
        newcomer = asyncio.create_task(ask(core, "b", np.ones((1, 1024), np.float32)))
        await asyncio.gather(keep_asking(), keep_asking())
        assert set(newcomer.result().flat) == {2 * 1024}

    save_filled(tmp_path / "a", 1)
    save_filled(tmp_path / "b", 2)
    core, newcomer = core_with(10 * MIB, tmp_path), None
    asyncio.run(scenario())


def test_large_tensors_that_depend_on_a_shape_are_not_kept(tmp_path):
    async def scenario():
        await core.repository.load_all()
        before = ledger.used
        for n in range(1000, 1020):
            assert (await ask(core, "m", np.ones(n, np.float32))).item() == n * n - 1
        workspaces.evict()
        assert ledger.used - before < MIB

    ops = [
        op("Range", "", "count", start=0, stop="n*n", step=1),
        op("TypeCast", "count", "floats", dtype="f32"),
        op("ReduceMax", "floats", "y", axes=[0]),
    ]
    save(tmp_path / "m", network(ops, shape=("n",)))
    core = core_with(40 * MIB, tmp_path)
    asyncio.run(scenario())


@pytest.mark.parametrize("limit", ["max_model_memory", "memory_budget"])
def test_constants_that_double_are_refused_before_they_are_made(tmp_path, limit):
    ops = [op("Concat", f"c{i} c{i}", f"c{i + 1}", axis=0) for i in range(28)]
    ops += [op("ReduceSum", "c28", "sum", axes=[0]), op("Add", "x sum")]
    save(tmp_path / "m", network(ops, c0=[1]))
    core = core_with(
        4 * MIB if limit == "memory_budget" else GIB,
        tmp_path,
        max_model_memory=GIB if limit == "memory_budget" else 4 * MIB,
    )
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=limit.replace("_", "-")):
            asyncio.run(core.repository.load("m"))
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_what_could_never_fit_is_refused_at_once(tmp_path):
    save_filled(tmp_path / "huge", 1, rows=5000)
    save(tmp_path / "heavy", HEAVY)
    with Server(tmp_path, "--memory-budget", "16MiB") as server:
        assert "--memory-budget" in server.http.get("/models/huge").json()["reason"]
        assert "--memory-budget" in refusal(server.infer("heavy", x=[[1]] * 2000), 413)
        assert server.infer("heavy", x=[[1]] * 2).json()["outputs"]["y"] == [[4], [4]]


def test_more_models_than_fit_all_answer_within_the_budget(tmp_path):
    def client(first):
        for turn in range(16):
            index = (first + 3 * turn) % 8
            reply = server.http.post(f"/models/m{index}/infer", content=request)
            assert set(reply.json()["outputs"]["y"][0]) == {4096 * index}

    for index in range(8):
        save_filled(tmp_path / f"m{index}", index, rows=4096)
    request = json.dumps({"inputs": {"x": [[1] * 4096]}})
    with Server(tmp_path, "--memory-budget", "72MiB") as server, ThreadPoolExecutor() as pool:
        assert server.http.get("/v2/health/ready").status_code == 200
        models = server.http.get("/models").json()["models"]
        assert [each["resident"] for each in models] == [True] * 3 + [False] * 5
        assert {each["state"] for each in models} == {"ready"}
        baseline = process_memory(server, "VmRSS") - server.metric("memory_used_bytes")
        [*pool.map(client, range(3))]
        assert process_memory(server, "VmHWM") < baseline + (72 + 16) * MIB


def test_a_large_workspace_returns_when_the_load_ends(tmp_path):
    save(tmp_path / "heavy", HEAVY)
    with Server(tmp_path) as server:
        before = process_memory(server, "VmRSS")
        server.infer("heavy", x=[[1]] * 2500).raise_for_status()
        assert process_memory(server, "VmHWM") > before + 40 * MIB
        eventually(lambda: process_memory(server, "VmRSS") < before + 12 * MIB)
        assert server.metric("memory_used_bytes") < MIB
