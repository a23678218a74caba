"""What /metrics shows. No label comes from a request."""

from collections.abc import Iterator

import jax
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemma_jax.server.service import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
# The engine's counts of computed and of reused tokens are left out. How they change around a
# request would tell its client how much of the prompt another has sent.
_COUNTERS = {
    "embedded_tokens": "Tokens that an embedding model has read.",
    "new_tokens": "Tokens that were generated.",
    "row_steps": "Decode steps times their rows, idle ones included.",
}
_GAUGES = {"running": "Sequences in the batch.", "waiting": "Sequences in the queue."}


class Metrics(Collector):
    def __init__(self, engine: Worker) -> None:
        self._engine, self._after_warm_up = engine, engine.stats()
        self.registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter(
            "gemma_jax_requests",
            "Requests that have ended. 499 is for a client that left.",
            ("route", "status"),
            registry=registry,
        )
        self.seconds = prometheus.Histogram(
            "gemma_jax_request_seconds",
            "From a request's arrival to its end.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = prometheus.Histogram(
            "gemma_jax_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.prompt_tokens = prometheus.Counter(
            "gemma_jax_prompt_tokens",
            "Tokens in the prompts that were queued, cached or not.",
            registry=registry,
        )
        self._compilations = prometheus.Counter(
            "gemma_jax_compilations",
            "Programs compiled, or read from disk, since the warm-up.",
            registry=registry,
        )
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, about in _COUNTERS.items():
            if name in stats:  # Each kind of model has only its own.
                count = stats[name] - self._after_warm_up[name]
                yield CounterMetricFamily(f"gemma_jax_{name}", about, count)
        for name, about in _GAUGES.items():
            yield GaugeMetricFamily(f"gemma_jax_{name}", about, stats[name])

    def _on_jax_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            self._compilations.inc()
