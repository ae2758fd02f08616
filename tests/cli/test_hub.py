"""`hf://` models, from a stand-in for the hub on loopback."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
import onnx
import pytest

import primserve
from tests import harness
from tests.checkpoints import edit_json, write_checkpoint
from tests.decoders import write_decoder, write_gguf
from tests.support import DIGITS, OnnxBuilder, primserve_command
from tests.tasks.support import write_export

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := urlsplit(self.path).path)
        _, _, name, *rest = path.removeprefix("/api/models").split("/", 5)
        files = self.server.repositories.get(name)
        if files is None:
            self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif rest and rest[1] not in ("main", "v1", "refs%2Fpr%2F3", COMMIT):
            self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        elif rest[:1] == ["tree"]:
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
            self.reply(json.dumps(tree).encode())
        elif path.startswith("/api"):
            siblings = [{"rfilename": file} for file in files]
            self.reply(json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        else:
            self.reply(files[rest[2]])

    def do_HEAD(self):
        self.do_GET()

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        described = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (described | {"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    b = OnnxBuilder()
    y = b.Mul(b.input("x", "batch", 2), np.float32([2, 3]))
    split = b.save(tmp_path, y, save_as_external_data=True, location="w.data", size_threshold=0)
    escaping = onnx.load(split, load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../w.data"
    weights = (tmp_path / "w.data").read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.repositories = (
            [],
            {
                "usual": {
                    "onnx/model.onnx": split.read_bytes(),
                    "onnx/w.data": weights,
                    "onnx/model_int8.onnx": harness.onnx_times(8),
                    "README.md": b"",
                },
                "single": {"deep/net.onnx": harness.onnx_times(5)},
                "several": {"encoder.onnx": b"cut", "decoder.onnx": b""},
                "torch": {"model.safetensors": b""},
                "escaping": {"onnx/model.onnx": escaping.SerializeToString(), "w.data": weights},
                "digits": {
                    file.name: file.read_bytes() for file in DIGITS.iterdir() if file.is_file()
                },
            },
        )
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_serve_downloads_names_and_runs_and_no_route_downloads(hub):
    files = ("usual", "usual@v1/onnx/model_int8.onnx", "single", "digits/model.json")
    with harness.Server(*(f"hf://org/{file}" for file in files)) as server:
        assert server.started["models"] == ["digits", "single", "usual", "usual-int8"]
        for name, expected in {"usual": [2, 3], "usual-int8": [8, 8], "single": [5, 5]}.items():
            assert [*server.infer(name, x=[[1, 1]]).json()["outputs"].values()] == [[expected]]
        assert server.http.get("/v2/health/ready").status_code == 200
        assert not [path for path in hub.asked if path.endswith(("README.md", "train.py"))]

        hub.asked.clear()
        assert server.http.put("/models/usual").status_code == 200
        address = "hf://org/several/encoder.onnx"
        for reply in (
            server.http.put(f"/models/{address}"),
            server.http.put("/models/mine", content=address),
            server.http.put("/models/mine", json=harness.times(2) | {"weights": address}),
            server.http.post(f"/v2/repository/models/{quote(address, safe='')}/load"),
            server.infer(quote(address, safe=""), x=[[1]]),
        ):
            assert reply.status_code in (400, 404, 405, 409)
        assert hub.asked == []


def publish(hub, folder):
    files = filter(Path.is_file, folder.rglob("*"))
    hub.repositories[folder.name] = {
        f.relative_to(folder).as_posix(): f.read_bytes() for f in files
    }
    hub.repositories[folder.name] |= {"pytorch_model.bin": b"", "vocab.txt": b"", "README.md": b""}


def test_gguf_files_are_served_from_the_hub_and_from_an_upload(hub, tmp_path):
    folder = write_decoder(tmp_path / "hf")
    (published := tmp_path / "tiny-GGUF").mkdir()
    whole = write_gguf(published / "tiny-Q8_0.gguf", folder, "Q8_0")
    write_gguf(published / "tiny-F16.gguf", folder, "F16", split_max_tensors=12)
    publish(hub, published)
    assert "name one" in primserve_command("inspect", "hf://org/tiny-GGUF", status=1)
    (repository := tmp_path / "models").mkdir()
    files = (whole.name, "tiny-F16-00001-of-00002.gguf")
    with harness.Server(repository, *(f"hf://org/tiny-GGUF/{each}" for each in files)) as server:
        assert server.started["models"] == ["tiny-F16", "tiny-Q8_0"]
        assert server.http.put("/models/mine", content=whole.read_bytes()).is_success
        assert (repository / "mine/1/model.gguf").is_file()
        for name in ("tiny-F16", "tiny-Q8_0", "mine"):
            assert server.http.get(f"/v2/models/{name}").json()["platform"] == "primserve_gguf"


def test_a_checkpoint_is_preferred_to_its_export_if_we_can_run_it(hub, tmp_path):
    changes = {"known": {}, "novel": {"model_type": "novel"}, "odd": {"hidden_act": "novel"}}
    for name, change in changes.items():
        edit_json(
            write_checkpoint(folder := tmp_path / name, pooling="cls") / "config.json", **change
        )
        (folder / "onnx").mkdir()
        write_export(tmp_path / "export").rename(folder / "onnx" / "model.onnx")
        publish(hub, folder)
    with harness.Server(*(f"hf://org/{name}" for name in changes)) as server:
        for name in changes:
            path = tmp_path / name / ("" if name == "known" else "onnx/model.onnx")
            ids = {"input_ids": [[2, 5, 3]], "attention_mask": [[1, 1, 1]]}
            if name == "known":
                ids = {"input_ids": [2, 5, 3], "token_type_ids": [0, 0, 0], "lengths": [3]}
            found = server.infer(name, **ids).json()["outputs"]["sentence_embedding"]
            assert np.array_equal(np.float32(found), primserve.load(path).embed(["a"]))
    fetched = [path.replace(COMMIT, "main").replace("/resolve/main", "") for path in hub.asked]
    assert not [path for path in fetched if path.endswith((".bin", ".txt", ".md"))]
    assert not {"/org/known/onnx/model.onnx", "/org/novel/model.safetensors"} & {*fetched}
    assert "attention_mask" in primserve_command("inspect", "hf://org/known/onnx/model.onnx")
    hub.shutdown()
    hub.server_close()
    found = json.loads(primserve_command("run", "hf://org/known", "a"))["embeddings"]
    assert np.array_equal(np.float32(found), primserve.load(tmp_path / "known").embed(["a"]))


def test_the_other_commands_and_the_cache_without_a_network(hub, tmp_path):
    np.save(inputs := tmp_path / "x.npy", [[1, 10]])
    assert "Mul" in primserve_command("inspect", "hf://org/usual/onnx/")
    primserve_command("inspect", "hf://org/single")
    hub.shutdown()
    hub.server_close()
    assert "[[2.0,30.0]]" in primserve_command("run", "hf://org/usual", inputs)
    assert "[[5.0,50.0]]" in primserve_command("run", "hf://org/single/deep/net.onnx", inputs)
    for address in ("hf://org/several", "hf://org/usual/onnx/model_int8.onnx"):
        message = primserve_command("check", address, status=1)
        assert message.startswith("error: cannot get org/")
        assert "Connection refused" in message


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3"])
def test_a_pull_request_is_a_revision(hub, tmp_path, revision):
    np.save(inputs := tmp_path / "x.npy", [[1, 10]])
    address = f"hf://org/usual@{revision}/onnx/model_int8.onnx"
    assert "[[8.0,80.0]]" in primserve_command("run", address, inputs)
    assert "/org/usual/resolve/refs%2Fpr%2F3/onnx/model_int8.onnx" in hub.asked


def test_a_partly_cached_repository_serves_while_the_hub_is_silent(hub, tmp_path, monkeypatch):
    np.save(inputs := tmp_path / "x.npy", [[1, 10]])
    # Another program's download, which also records the files that it left out.
    code = "import huggingface_hub as h; h.snapshot_download('org/usual', ignore_patterns='*.md')"
    subprocess.run([sys.executable, "-c", code], check=True)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        assert "[[2.0,30.0]]" in primserve_command("run", "hf://org/usual", inputs)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("org", "expected hf://OWNER/NAME"),
        ("org/absent", "the hub has no org/absent"),
        ("org/usual@v9", "no such revision"),
        ("org/usual/onnx/modl.onnx", "did you mean 'onnx/model.onnx'"),
        ("org/usual/README.md", "expected a .json, .onnx or .gguf file"),
        ("org/several", "hf://org/several/decoder.onnx\n  hf://org/several/encoder.onnx\n"),
        ("org/several/encoder.onnx", "encoder.onnx: the file is cut off"),
        ("org/torch", "has no ONNX or GGUF file"),
        ("org/escaping", "outside the model's folder"),
    ],
)
def test_a_failure_names_its_cause(hub, address, message):
    assert message in primserve_command("inspect", f"hf://{address}", status=1)
