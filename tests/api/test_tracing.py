"""Spans, as a collector on loopback receives them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.api.test_grpc import connect, infer, request
from tests.checkpoints import write_checkpoint
from tests.harness import Server, eventually, identity, save

PARENT = "b7ad6b7169203331"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                names = {a.key: a.value.string_value for a in resource.resource.attributes}
                server.services.add(names["service.name"])
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.services = [], set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_request_joins_its_callers_trace_with_spans_for_queue_and_compute(collector, tmp_path):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    over_http, over_grpc, of_text = traces = "1" * 32, "2" * 32, "3" * 32
    save(tmp_path / "echo", identity())
    write_checkpoint(tmp_path / "embedder")
    with Server(tmp_path, "--grpc-port", 0, env=env) as server:
        server.http.headers["traceparent"] = f"00-{of_text}-{PARENT}-01"
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
        server.http.headers["traceparent"] = f"00-{over_http}-{PARENT}-01"
        assert server.infer("echo", x=[[1]]).is_success
        with connect(server) as channel:
            infer(channel)(
                request([[1]]), metadata=[("traceparent", f"00-{over_grpc}-{PARENT}-01")]
            )
        eventually(lambda: sum(s.trace_id.hex() in traces for s in collector.spans) == 9)

    assert collector.services == {"primserve"}
    names = {
        over_http: "POST /models/{name}/infer",
        of_text: "POST /v1/embeddings",
        over_grpc: "inference.GRPCInferenceService/ModelInfer",
    }
    for trace, name in names.items():
        spans = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        whole, queue, compute = spans[name], spans["queue"], spans["compute"]
        assert whole.parent_span_id.hex() == PARENT
        assert queue.parent_span_id == compute.parent_span_id == whole.span_id
        times = [
            whole.start_time_unix_nano,
            queue.start_time_unix_nano,
            compute.start_time_unix_nano,
            compute.end_time_unix_nano,
            whole.end_time_unix_nano,
        ]
        assert times == sorted(times)


def test_an_exporter_that_is_not_installed_is_named_and_the_server_serves(tmp_path):
    with Server(
        save(tmp_path / "echo", identity()), env={"OTEL_TRACES_EXPORTER": "absent"}
    ) as server:
        assert server.infer("echo", x=[[1]]).is_success
        assert "'absent' is not installed" in server.logs()[0]["error"]
