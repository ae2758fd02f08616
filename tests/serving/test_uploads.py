"""An upload is stored or refused, and never changes how the rest of a repository is read."""

import asyncio
import errno
import json
import os
from pathlib import Path

import pytest

from primserve import Error
from primserve.serving import uploads
from primserve.serving.errors import RequestError
from primserve.serving.repository import Repository
from primserve.serving.settings import Settings
from tests.harness import onnx_times, save, times


def started(*paths):
    repository = Repository(paths, Settings(all_versions=True))
    asyncio.run(repository.load_all())
    return repository


def factors(repository):
    """What each version of each model multiplies by."""
    return {
        (served.name, served.version): served.model.run({"x": [[1]]})["y"].item()
        for served in repository.served()
    }


def put(repository, name, files, override=False):
    async def send():
        async with (repository.stage_override if override else repository.stage)(name) as upload:
            for filename, content in files.items():
                with upload.create(filename) as file:
                    file.write(content)
            await (repository.override if override else repository.install)(upload)

    asyncio.run(send())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


SEVEN = {"model.json": json.dumps(times(7)).encode()}


@pytest.mark.parametrize("name", ["2024", "1", "model.json", "model.onnx", "config.pbtxt", "loose"])
def test_a_restart_finds_the_upload_and_all_that_was_there(tmp_path, name):
    save(tmp_path / "m", times(2))
    (tmp_path / "loose.onnx").write_bytes(onnx_times(3))
    put(repository := started(tmp_path), name, SEVEN)
    expected = {("m", "1"): 2, ("loose", "1"): 3, (name, "2" if name == "loose" else "1"): 7}
    assert factors(repository) == factors(started(tmp_path)) == expected


def test_an_upload_takes_the_place_of_no_file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(onnx_times(3))
    before = contents(tmp_path)
    with pytest.raises(RequestError, match="cannot store"):
        put(started(tmp_path), "m.onnx", SEVEN)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["m", "2024"])
def test_an_override_never_touches_the_repository_and_a_load_undoes_it(tmp_path, name):
    save(tmp_path / "m" / "5", times(2))
    repository, before = started(tmp_path), contents(tmp_path)
    put(repository, name, SEVEN, override=True)
    assert factors(repository)[name, "1"] == 7
    assert not repository.entry(name).persisted
    assert contents(tmp_path) == before
    asyncio.run(repository.load("m") if name == "m" else repository.unload(name))
    assert factors(repository) == {("m", "5"): 2}
    assert [entry.persisted for entry in repository.entries.values()] == [True]


def test_an_upload_follows_the_config_of_its_model(tmp_path):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "1" / "best.onnx").write_bytes(onnx_times(2))
    config = 'default_model_filename: "best.onnx" version_policy { specific { versions: [1, 2] } }'
    (tmp_path / "m" / "config.pbtxt").write_text(config)
    repository, three = started(tmp_path), {"model.onnx": onnx_times(3)}
    with pytest.raises(Error, match=r"asks for a model called 'best\.onnx'"):
        put(repository, "m", SEVEN)
    with pytest.raises(Error, match=r"cannot bring a config\.pbtxt"):
        put(repository, "m", three | {"config.pbtxt": b""})
    put(repository, "m", three)
    with pytest.raises(Error, match="would not serve version 3"):
        put(repository, "m", three)
    assert factors(repository) == factors(started(tmp_path)) == {("m", "1"): 2, ("m", "2"): 3}


def test_an_evicted_upload_is_loaded_again_from_where_it_was_stored(tmp_path):
    put(repository := started(tmp_path), "m", SEVEN)
    (served := repository.find("m")).evict()
    assert not served.resident
    assert served.make_resident().run({"x": [[1]]})["y"].item() == 7


def failing_within(folder, monkeypatch, owner, function, code):
    """Permissions would not stop a test that runs as root, and it cannot fill a disk."""
    real = getattr(owner, function)

    def refuse(path, *arguments, **named):
        if Path(path).is_relative_to(folder):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **named)

    monkeypatch.setattr(owner, function, refuse)


@pytest.mark.parametrize(
    ("owner", "function", "code", "status"),
    [
        (os, "mkdir", errno.EROFS, 409),
        (os, "mkdir", errno.ENOSPC, 507),
        (Path, "open", errno.ENOSPC, 507),
        (Path, "open", errno.EDQUOT, 507),
        (Path, "rename", errno.ENOSPC, 507),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, monkeypatch, owner, function, code, status):
    save(tmp_path / "m", times(2))
    repository = started(tmp_path)
    for name in ("m", "new"):
        with monkeypatch.context() as patch:
            failing_within(tmp_path, patch, owner, function, code)
            with pytest.raises(RequestError, match="cannot store the model") as refused:
                put(repository, name, SEVEN)
        assert refused.value.status == status
    assert factors(repository) == factors(started(tmp_path)) == {("m", "1"): 2}
    assert list(started(tmp_path).entries) == ["m"]


def test_a_new_name_goes_to_the_first_repository_that_can_be_written(tmp_path, monkeypatch):
    save(tmp_path / "fixed" / "m", times(2))
    (tmp_path / "uploads").mkdir()
    failing_within(tmp_path / "fixed", monkeypatch, os, "mkdir", errno.EROFS)
    put(started(tmp_path / "fixed", tmp_path / "uploads"), "new", SEVEN)
    assert factors(started(tmp_path / "uploads")) == {("new", "1"): 7}


def test_only_long_abandoned_uploads_are_cleared_away(tmp_path):
    old, recent = (tmp_path / ".staged" / name for name in ("old", "recent"))
    old.mkdir(parents=True)
    recent.mkdir()
    os.utime(old, (0, 0))
    uploads.clear_abandoned(tmp_path)
    assert (old.exists(), recent.exists()) == (False, True)
