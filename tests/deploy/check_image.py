"""The image that `build_image` made. Run by hand, as root: pytest -s tests/deploy/check_image.py"""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.deploy.support import ROOT, assert_reads_a_two, free_port, is_ready
from tests.harness import eventually, refusal, times

WORK = ROOT / "build/image"

# As an engine does: a read-only root, and the command as PID 1 under the image's user.
ENTER = """
root=$1 user=$2; shift 2
mount --bind -o ro $root $root && mount -t proc proc $root/proc && mount --rbind /dev $root/dev &&
exec chroot --userspec=$user $root /usr/bin/env -i "$@"
"""


def buildah(*arguments):
    store = ["--root", WORK / "store", "--runroot", WORK / "run", "--storage-driver", "vfs"]
    return subprocess.check_output(["buildah", *store, *arguments], text=True).strip()


@contextmanager
def unpacked(name):
    container = buildah("from", "--pull-never", name)
    try:
        yield Path(buildah("mount", container))
    finally:
        buildah("rm", container)


@pytest.fixture(scope="module")
def root():
    with unpacked("localhost/primserve") as folder:
        yield folder


@pytest.fixture(scope="module")
def config():
    return json.loads(buildah("inspect", "localhost/primserve"))["Docker"]["config"]


class Container:
    def __init__(self, root, config):
        self._root, self._config, port = root, config, free_port()
        self._env = [f"PRIMSERVE_PORT={port}", "PRIMSERVE_ADMIN_KEY=k", "PRIMSERVE_HOST=127.0.0.1"]
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
        started = time.monotonic()
        self.process = self._enter(*config["Entrypoint"], *config["Cmd"])
        eventually(lambda: self.process.poll() is not None or is_ready(self.http))
        self.seconds_to_ready = time.monotonic() - started

    def _enter(self, *command):
        alone = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", ENTER, "sh"]
        env = [*self._config["Env"], *self._env]
        return subprocess.Popen([*alone, self._root, self._config["User"], *env, *command])

    @property
    def pid(self):
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def is_healthy(self):
        form, *command = self._config["Healthcheck"]["Test"]
        assert form == "CMD"
        return self._enter(*command).wait() == 0


@pytest.fixture
def container(root, config):
    running = Container(root, config)
    yield running
    running.http.close()
    if running.process.poll() is None:
        os.kill(running.pid, signal.SIGINT)  # not `unshare`, which would leave it running
    running.process.wait()


def test_it_is_at_most_300_mb_above_its_base(root):
    def size(folder):
        return int(subprocess.check_output(["du", "-sb", folder]).split()[0])

    with unpacked("localhost/base") as base:
        below = size(base)
    added = size(root) - below
    print(f"\n{added / 1e6:.0f} MB above a base of {below / 1e6:.0f} MB")
    assert added <= 300e6


def test_a_start_compiles_no_python(root):
    python = [
        "chroot",
        root,
        "/opt/primserve/bin/python",
        "-Bvc",
        "import primserve.api.process",
    ]
    trace = subprocess.check_output(python, stderr=subprocess.STDOUT, text=True)
    loaded = re.findall(r"# code object from '?([^'\n]+)", trace)
    assert loaded
    assert not [path for path in loaded if not path.endswith(".pyc")]


def test_its_user_owns_a_home_and_a_folder_for_uploads(root, config):
    home = dict(each.split("=", 1) for each in config["Env"])["HOME"]
    for folder in (home, "/uploads"):
        status = (root / folder.lstrip("/")).stat()
        assert f"{status.st_uid}:{status.st_gid}" == config["User"]


def test_it_holds_no_compiler(root):
    tool = re.compile(r"(.*-)?(cc|cc1|cc1plus|gcc|[cg]\+\+|clang|as|ld|c?make|ninja)(-\d+)?")
    programs = [p for p in root.rglob("*") if p.is_file() and os.access(p, os.X_OK)]
    assert root / "opt/primserve/bin/primserve" in programs
    assert not [path for path in programs if tool.fullmatch(path.name)]


@pytest.mark.parametrize("start", range(3))
def test_it_is_ready_within_3_seconds_and_answers(container, start):
    print(f"\nready in {container.seconds_to_ready:.2f} s")
    assert_reads_a_two(container.http)
    assert container.seconds_to_ready <= 3


def test_it_is_pid_1_without_privileges_on_a_read_only_root(container, config):
    process = Path(f"/proc/{container.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    assert status["NSpid"].split()[-1] == "1"
    assert "0" not in (status["Uid"] + status["Gid"]).split()
    assert int(status["CapEff"], 16) == 0
    assert os.statvfs(process / "root").f_flag & os.ST_RDONLY
    assert "PRIMSERVE_HOST=0.0.0.0" in config["Env"]
    upload = container.http.put("/models/m", json=times(2), headers={"x-api-key": "k"})
    assert "cannot store the model" in refusal(upload, 409)
    assert_reads_a_two(container.http)


def test_sigterm_fails_the_health_check_and_then_stops_it_cleanly(container):
    assert container.is_healthy()
    os.kill(container.pid, signal.SIGTERM)
    assert not container.is_healthy()
    assert_reads_a_two(container.http)
    assert container.process.wait(10) == 0
