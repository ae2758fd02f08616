import asyncio
import os
import tempfile
from pathlib import Path

import pytest

from primserve.serving import layout, uploads
from primserve.serving.errors import RequestError
from primserve.serving.repository import Repository
from primserve.serving.settings import Settings
from primserve.serving.uploads import Upload


class KilledError(BaseException):
    pass


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("renames", range(4))
def test_a_kill_between_any_two_renames_leaves_a_whole_model(
    tmp_path, monkeypatch, replace, renames
):
    (tmp_path / "m" / "1").mkdir(parents=True)
    upload = Upload("m", tmp_path / "m")
    for name in ("model.json", "weights"):
        (tmp_path / "m" / "1" / name).write_text("old")
        with upload.create(f"2/{name}") as file:
            file.write(b"new")
    rename, allowed = Path.rename, iter(range(renames))

    def mortal_rename(source, target):
        if next(allowed, None) is None:
            raise KilledError
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", mortal_rename)
        try:
            upload.commit(replace)
        except KilledError:
            assert renames < 3
    uploads.recover(tmp_path)

    assert list(layout.find_models([tmp_path])) == ["m"]
    *_, latest = layout.versions(tmp_path / "m").values()
    assert [path.read_text() for path in latest.iterdir()] == ["new" if renames else "old"] * 2
    assert [path.read_text() for path in tmp_path.rglob("1/*")] == ["old"] * 2, "nothing is deleted"
    upload.discard()


def test_only_long_abandoned_uploads_are_cleared_away(tmp_path):
    old, recent = (tmp_path / ".staged" / name for name in ("old", "recent"))
    old.mkdir(parents=True)
    recent.mkdir()
    os.utime(old, (0, 0))
    uploads.recover(tmp_path)
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_read_only_repository_is_left_alone(tmp_path, monkeypatch):
    mkdir = os.mkdir

    # Permissions would not stop a test that runs as root.
    def refuse(path, *arguments):
        if Path(path).is_relative_to(tmp_path):
            raise OSError(30, "Read-only file system")
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)
    upload = Upload("m", tmp_path / "m")
    upload.commit(replace=False)
    assert upload.target is None
    assert upload.folder.is_relative_to(tempfile.gettempdir())
    upload.discard()
    assert not upload.folder.exists()
    assert not list(tmp_path.iterdir())


def test_a_read_only_file_system_starts_and_refuses_uploads(tmp_path, monkeypatch):
    (tmp_path / ".committed" / "left").mkdir(parents=True)

    def refuse(*arguments):
        raise OSError(30, "Read-only file system")

    async def upload():
        async with Repository([tmp_path], Settings()).stage("m"):
            pass

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(RequestError, match="cannot store the model: Read-only") as refused:
        asyncio.run(upload())
    assert refused.value.status == 507
