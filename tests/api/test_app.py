"""The app inside a program of its user's, on stock uvicorn."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse

from primserve.api import create_app
from tests.harness import eventually, refusal, save, times

BODY, ANSWER = {"inputs": {"x": [[4]]}}, {"outputs": {"y": [[8]]}}


@pytest.fixture
def double(tmp_path):
    return save(tmp_path / "double", times(2))


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            eventually(lambda: server.started)
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_mounted_under_a_prefix_it_starts_with_its_first_request(double):
    outer = FastAPI()
    outer.mount("/ml", create_app(double, api_key="secret"))
    with running(outer) as http:
        for wrong in "", "s":
            refusal(
                http.post("/ml/models/double/infer", json=BODY, headers={"x-api-key": wrong}), 401
            )
        key = {"x-api-key": "secret"}
        assert http.post("/ml/models/double/infer", json=BODY, headers=key).json() == ANSWER
        assert http.get("/ml/v2/health/ready").status_code == 200
        assert "/ml/openapi.json" in http.get("/ml/docs").text
        assert http.get("/ml/docs/assets/swagger-ui.css").status_code == 200
        refusal(http.get("/ml/nowhere", headers=key), 404)
        assert "uploads and unloads are off" in refusal(
            http.delete("/ml/models/double", headers=key), 403
        )


def test_a_probe_alone_starts_a_mounted_app(double):
    (outer := FastAPI()).mount("/ml", create_app(double))
    with running(outer) as http:
        eventually(lambda: http.get("/ml/v2/health/ready").status_code == 200)
        assert http.get("/ml/models/double").json()["state"] == "ready"


def test_middleware_sees_inference_and_its_failures(double):
    app, seen = create_app(double, api_key=["k"]), []
    app.add_middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
    )

    @app.middleware("http")
    async def note(request, call_next):
        seen.append((response := await call_next(request)).status_code)
        return response

    route, page = "/models/double/infer", {"origin": "https://example.com", "x-api-key": "k"}
    with running(app) as http:
        replies = [
            http.options(
                route, headers={"origin": page["origin"], "access-control-request-method": "POST"}
            ),
            http.post(route, json={"inputs": {"x": [[4] * 100_000]}}, headers=page),
            http.post(route, json={}, headers=page),
            http.get("/v2", headers=page),
        ]
    assert seen == [reply.status_code for reply in replies] == [200, 200, 400, 200]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {"*"}
    assert replies[1].json()["outputs"]["y"] == [[8] * 100_000]


def test_a_reply_may_stream(double):
    app, has_read = create_app(double), threading.Event()

    async def lines():
        yield "first\n"
        yield f"{await asyncio.to_thread(has_read.wait, 20)}\n"

    app.add_api_route("/lines", lambda: StreamingResponse(lines()))
    with running(app) as http, http.stream("GET", "/lines") as reply:
        received = reply.iter_lines()
        assert next(received) == "first"
        has_read.set()
        assert list(received) == ["True"]


def test_a_fault_of_a_route_has_the_common_form(double):
    app = create_app(double)
    app.add_api_route("/fault", lambda: 1 / 0)
    with running(app) as http:
        assert refusal(http.get("/fault"), 500) == "internal error: ZeroDivisionError"
