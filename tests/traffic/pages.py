"""Pages of metrics as vLLM writes them, and a server for them on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

LABELS = ["engine", "model_name"]


def page(*engines, context=40_960, hit_rate=None, says_context=True):
    """Each engine is a model's name, its prompts' lengths and its answers' lengths."""
    registry = CollectorRegistry()
    edges = [m * 10**power for power in range(8) for m in (1, 2, 5) if m * 10**power <= context]
    histograms = [
        Histogram(f"vllm:request_{name}_tokens", "", LABELS, registry=registry, buckets=edges)
        for name in ("prompt", "generation")
    ]
    queries, hits = (
        Counter(f"vllm:prefix_cache_{name}", "", LABELS, registry=registry)
        for name in ("queries", "hits")
    )
    if says_context:
        cache = {"kv_cache_size_tokens": 8 * context, "kv_cache_max_concurrency": 8.0}
        Gauge("vllm:cache_config_info", "", cache, registry=registry).labels(**cache).set(1)
    for index, (model, *lengths) in enumerate(engines):
        for histogram, values in zip(histograms, lengths, strict=True):
            series = histogram.labels(index, model)
            for value in values:
                series.observe(value)
        tokens = 0 if hit_rate is None else sum(lengths[0])
        queries.labels(index, model).inc(tokens)
        hits.labels(index, model).inc(round(tokens * (hit_rate or 0)))
    return generate_latest(registry).decode()


@contextlib.contextmanager
def serving(routes, now=None, authorization=None):
    """Yield the address of a server. A route is a page's text, or a path to redirect to."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = routes.get(self.path.partition("?")[0])
            status = 404 if body is None else 307 if body.startswith("/") else 200
            is_allowed = authorization in (None, self.headers["Authorization"])
            self.send_response(status if is_allowed else 401)
            if status == 307:
                self.send_header("Location", body)
            self.end_headers()
            self.wfile.write((body or "").encode())

        def date_time_string(self, timestamp=None):
            return super().date_time_string(now)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
