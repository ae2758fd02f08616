"""OpenTelemetry. FastAPI makes the span of an HTTP request, and this module those of the rest."""

import os
import time
from contextlib import AbstractContextManager
from importlib.metadata import entry_points

from opentelemetry import propagate, trace

from primserve.api.access import Headers
from primserve.errors import Error
from primserve.serving.inference import Inference
from primserve.serving.logs import log

_tracer = trace.get_tracer("primserve")

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def _otlp_setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter_names() -> list[str]:
    """None unless a variable asks for one, so that by default nothing leaves the process."""
    listed = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    otlp = _OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}")
    names = [name.strip() for name in listed.lower().split(",")]
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def configure() -> bool:
    """Sets the process's exporters from the standard variables. The SDK reads the others.

    Gives whether anything records spans, which a launcher may have arranged before.
    """
    _add_exporters()
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _add_exporters() -> None:
    names = _exporter_names()
    if not names or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    exporters = entry_points(group="opentelemetry_traces_exporter")
    if missing := [name for name in names if name not in exporters.names]:
        # A cluster may set these variables for every pod, so this is no reason not to serve.
        cause = f"the exporter {missing[0]!r} is not installed: pip install 'primserve[otel]'"
        log("tracing is off", Error(cause))
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "primserve"})
    provider = TracerProvider(resource=resource)
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(exporters[name].load()()))
    trace.set_tracer_provider(provider)


def grpc_span(method: str, metadata: Headers) -> AbstractContextManager[trace.Span]:
    attributes = {"rpc.system.name": "grpc", "rpc.method": method}
    parent = propagate.extract(metadata)
    return _tracer.start_as_current_span(method, parent, trace.SpanKind.SERVER, attributes)


def name_route(template: str) -> None:
    """For a request that FastAPI's router, which would name its span, does not see."""
    span = trace.get_current_span()
    span.update_name(f"POST {template}")
    span.set_attribute("http.route", template)


def record(inference: Inference) -> None:
    """Adds the spans of a request's wait and of its run, which it may have shared with others."""
    if not trace.get_current_span().is_recording():
        return
    epoch = time.time_ns() - time.perf_counter_ns()
    served = inference.served
    attributes = {"primserve.model": served.name, "primserve.version": served.version}
    for name, start, end in (
        ("queue", inference.queued_at, inference.started_at),
        ("compute", inference.started_at, inference.finished_at),
    ):
        span = _tracer.start_span(name, attributes=attributes, start_time=epoch + int(start * 1e9))
        span.end(epoch + int(end * 1e9))
