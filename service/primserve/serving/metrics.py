"""The counters in Prometheus's terms. They are gathered when asked for, not with each request."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from primserve.ledger import ledger
from primserve.serving.core import Core
from primserve.serving.served import ServedModel

_MODEL = ["model", "version"]

# Each histogram's name and help, by its attribute of `Statistics`.
_HISTOGRAMS = {
    "success": ("request_seconds", "From the arrival of a successful request to its reply."),
    "queue": ("queue_seconds", "A request's wait for its run."),
    "compute": ("compute_seconds", "The run that a request was part of."),
    "batch_size": ("batch_size", "The rows of a run."),
}

# Likewise, for the models that generate text.
_DECODER_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From a request's arrival to its first token."),
    "token_rate": ("generation_tokens_per_second", "A request's rate after its first token."),
}
_DECODER_COUNTERS = {
    "prompt_tokens": "The tokens of the prompts that were answered.",
    "cached_tokens": "Those of them that were found in the KV cache.",
    "generated_tokens": "The tokens of the answers.",
    "preemptions": "The times that a sequence gave up its pages, to be computed again.",
}


class _CoreCollector(Collector):
    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield from self._histograms(_HISTOGRAMS, self._core.repository.served())
        yield from self._gauges()
        if decoders := [each for each in self._core.repository.served() if each.generates]:
            yield from self._histograms(_DECODER_HISTOGRAMS, decoders)
            yield from self._tokens_and_pages(decoders)

    def _counters(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("primserve_requests", "Inference requests.", labels=_MODEL)
        errors = CounterMetricFamily(
            "primserve_errors", "Failed inference requests.", labels=[*_MODEL, "status"]
        )
        served = self._core.repository.served()
        counted = {(each.name, each.version): each.statistics.statuses for each in served}
        for labels, statuses in {**counted, ("", ""): self._core.unrouted}.items():
            requests.add_metric(labels, statuses.total())
            for status in statuses.keys() - {200}:
                errors.add_metric([*labels, str(status)], statuses[status])
        yield from (requests, errors)

    def _histograms(
        self, histograms: dict[str, tuple[str, str]], models: list[ServedModel]
    ) -> Iterator[Metric]:
        for attribute, (name, description) in histograms.items():
            family = HistogramMetricFamily(f"primserve_{name}", description, labels=_MODEL)
            for served in models:
                histogram = getattr(served.statistics, attribute)
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(histogram.buckets), strict=True))
                family.add_metric([served.name, served.version], buckets, histogram.total)
            yield family

    def _tokens_and_pages(self, decoders: list[ServedModel]) -> Iterator[Metric]:
        for name, description in _DECODER_COUNTERS.items():
            family = CounterMetricFamily(f"primserve_{name}", description, labels=_MODEL)
            for served in decoders:
                family.add_metric([served.name, served.version], getattr(served.statistics, name))
            yield family
        description = "Pages that sequences hold, and idle ones that a later prompt may reuse."
        pages = GaugeMetricFamily("primserve_kv_pages", description, labels=[*_MODEL, "state"])
        for served in decoders:
            cache = model.decoder.cache if (model := served.model) else None
            counts = (cache.pages_used, cache.pages_idle) if cache else (0, 0)
            for state, count in zip(("used", "idle"), counts, strict=True):
                pages.add_metric([served.name, served.version, state], count)
        yield pages

    def _gauges(self) -> Iterator[Metric]:
        core = self._core
        memory = GaugeMetricFamily(
            "primserve_model_memory_bytes",
            "Weights, workspace and KV cache.",
            labels=[*_MODEL, "kind"],
        )
        for served in core.repository.served():
            for kind, size in served.memory.items():
                memory.add_metric([served.name, served.version, kind], size)
        yield memory
        for name, description, value in (
            ("budget", "What --memory-budget allows.", ledger.budget),
            ("used", "What is charged to that budget.", ledger.used),
        ):
            yield GaugeMetricFamily(f"primserve_memory_{name}_bytes", description, value)
        entries = core.repository.entries
        for name, description, values in (
            ("queue_requests", "Requests in the server.", core.queued_requests.held),
            ("queue_bytes", "The bytes that they hold.", core.queued_bytes.held),
            (
                "model_ready",
                "1 while it serves.",
                {n: bool(e.versions) for n, e in entries.items()},
            ),
        ):
            family = GaugeMetricFamily(f"primserve_{name}", description, labels=["model"])
            for model in entries:
                family.add_metric([model], values.get(model, 0))
            yield family


def make_registry(core: Core) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_CoreCollector(core))
    ProcessCollector(registry=registry)
    return registry
