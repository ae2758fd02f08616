"""Models whose files are links, or change under the server."""

import asyncio
import json
import os
import resource
import shutil

import numpy as np
import pytest

import primserve
from primserve.formats.files import OpenFile
from primserve.serving.core import Core
from primserve.serving.errors import RequestError
from primserve.serving.scheduler import Request
from primserve.serving.settings import Settings
from tests.harness import Server, eventually, identity, onnx_times, refusal, save, times
from tests.support import OnnxBuilder, op

# More than a constant may have and still be read together with its model's graph.
LENGTH = 5000


def adding(folder, value, count=2, **options):
    """A model that adds `value` to its input `count` times, with its weights in other files."""
    folder.mkdir(parents=True, exist_ok=True)
    b = OnnxBuilder()
    y = b.input("x", 1)
    for _ in range(count):
        y = b.Add(y, np.full(LENGTH, value, np.float32))
    return b.save(folder, y, save_as_external_data=True, **options or {"location": "m.data"})


def overwrite(path, content):
    """In place, and with the times put back, as `rsync --inplace -t` may leave it."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def first_value(server, x=((1,),)):
    return np.ravel([*server.infer("m", x=x).json()["outputs"].values()])[0]


def point(link, target):
    (fresh := link.with_name(".link")).symlink_to(target)
    fresh.rename(link)


@pytest.mark.parametrize("link", ["models", "models/m", "models/m/1", "models/m/1/model.json"])
def test_polling_follows_a_link_that_is_moved(tmp_path, link):
    for release, factor in (("old", 2), ("new", 3)):
        save(tmp_path / release / "models/m/1", times(factor))
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    point(tmp_path / link, tmp_path / "old" / link)
    with Server(tmp_path / "models", "--poll", 0.05) as server:
        assert first_value(server) == 2
        point(tmp_path / link, tmp_path / "new" / link)
        eventually(lambda: first_value(server) == 3)


def test_a_link_keeps_its_name_and_a_load_follows_it(tmp_path):
    point(tmp_path / "m", save(tmp_path / "old", times(2)))
    with Server(tmp_path / "m") as server:
        point(tmp_path / "m", save(tmp_path / "new", times(3)))
        assert first_value(server) == 2
        server.http.put("/models/m").raise_for_status()
        assert first_value(server) == 3


def test_a_link_that_only_the_kernel_can_follow(tmp_path):
    """Like /proc/PID/root, this one's text names a path that is not what it leads to."""
    save(tmp_path / "m", times(2))
    with (tmp_path / "m.onnx").open("w+b") as file:
        file.write(onnx_times(3))
        file.flush()
        (tmp_path / "m.onnx").unlink()
        (tmp_path / "m" / "2").mkdir()
        point(tmp_path / "m/2/model.onnx", f"/proc/{os.getpid()}/fd/{file.fileno()}")
        with Server(tmp_path) as server:
            assert first_value(server) == 3


def test_polling_sees_external_data_that_changes_and_keeps_its_times(tmp_path):
    adding(tmp_path, 1).rename(tmp_path / "m.onnx")
    with Server(tmp_path, "--poll", 0.05) as server:
        assert first_value(server, [0]) == 2
        overwrite(tmp_path / "m.data", np.full(2 * LENGTH, 5, np.float32))
        eventually(lambda: first_value(server, [0]) == 10)


def test_polling_sees_a_missing_file_arrive(tmp_path):
    adding(tmp_path, 1).rename(tmp_path / "m.onnx")
    (tmp_path / "m.data").rename(tmp_path / "late")
    with Server(tmp_path, "--poll", 0.05) as server:
        assert "'m.data' is missing" in refusal(server.infer("m", x=[0]), 503)
        (tmp_path / "late").rename(tmp_path / "m.data")
        eventually(lambda: server.infer("m", x=[0]).is_success)


@pytest.mark.parametrize("change", ["overwrite", "replace", "delete"])
def test_a_file_that_changes_under_a_load_fails_it(tmp_path, monkeypatch, change):
    model, data, read, reads = adding(tmp_path, 1), tmp_path / "m.data", OpenFile.read, []
    new = np.full(2 * LENGTH, 5, np.float32).tobytes()

    def read_and_change(file, start, length):
        values = read(file, start, length)
        if file.name == data.name and not reads:
            reads.append(before := data.stat().st_ctime_ns)
            if change == "overwrite":
                eventually(lambda: overwrite(data, new) or data.stat().st_ctime_ns != before)
            elif change == "replace":
                (tmp_path / "new").write_bytes(new)
                (tmp_path / "new").rename(data)
            else:
                data.unlink()
        return values

    monkeypatch.setattr(OpenFile, "read", read_and_change)
    with pytest.raises(primserve.ModelError, match=r"m\.data"):
        primserve.load(model)


def test_a_model_whose_files_change_is_kept_or_else_loaded_anew(tmp_path):
    async def ask():
        with core.begin("m", "") as inference:
            await inference.lease()
            outputs = await inference.run(Request({"x": np.float32([0])}))
            return np.ravel([*outputs.values()])[0]

    async def scenario():
        await core.repository.load_all()
        core.repository.find("m").evict()
        shutil.rmtree(tmp_path / "m")
        with pytest.raises(RequestError, match="'m' failed to load") as refused:
            await ask()
        assert refused.value.status == 503
        adding(tmp_path / "m", 5)
        assert await ask() == 10
        shutil.rmtree(tmp_path / "m")
        core.repository.find("m").evict()
        assert await ask() == 10

    adding(tmp_path / "m", 1)
    core = Core([tmp_path], Settings())
    asyncio.run(scenario())


def test_a_model_may_have_more_files_than_can_be_open(tmp_path):
    model = adding(tmp_path, 1, count=1100, all_tensors_to_one_file=False)
    assert len([*tmp_path.iterdir()]) == 1101
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        (y,) = primserve.load(model).run({"x": [0]}).values()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert set(y) == {1100}


BAD = "\ud800"


@pytest.mark.parametrize(
    "model",
    [
        json.dumps(identity(shape=(BAD, 2))).encode(),
        json.dumps(identity()).replace('"x"', json.dumps(BAD)).encode(),
        json.dumps(identity()).replace('"y"', json.dumps(BAD)).encode(),
        json.dumps(identity() | {"ops": [op("Abs", "x") | {"name": BAD}]}).encode(),
        onnx_times(2).replace(b"batch", b"bat\xff\xfe"),
    ],
    ids=["dimension", "input", "output", "op", "onnx"],
)
def test_a_name_that_no_reply_could_hold_is_refused(server, model):
    refusal(server.http.put("/models/misnamed", content=model), 400)
    assert server.http.get("/models").status_code == 200


def test_a_start_lists_the_repository_a_fixed_number_of_times(tmp_path, monkeypatch):
    def listings(count):
        for index in range(count):
            save(tmp_path / str(count) / f"m{index}", times(2))
        listed.clear()
        core = Core([tmp_path / str(count)], Settings())
        asyncio.run(core.repository.load_all())
        assert len(core.repository.served()) == count
        return listed.count(tmp_path / str(count))

    listed, iterdir = [], type(tmp_path).iterdir
    monkeypatch.setattr(
        type(tmp_path), "iterdir", lambda path: listed.append(path) or iterdir(path)
    )
    assert 0 < listings(2) == listings(20)
