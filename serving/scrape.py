"""Reading ctrserve's counters from a running server's metrics page."""

import contextlib
import http.client
import re

LOOKUP_COUNTERS = {
    "hits": "ctrserve_cache_hits_total",
    "misses": "ctrserve_cache_misses_total",
    "unknown": "ctrserve_unknown_ids_total",
}


def lookup_totals(address: str, model: str) -> dict[str, int]:
    """Hits, misses and unknown ids of a model, over all its tables, from HOST:METRICS_PORT."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    label = re.escape(f'model="{model}"')
    return {
        key: round(sum(map(float, re.findall(rf"^{name}{{(?:.*,)?{label}.*}} (\S+)$", page, re.M))))
        for key, name in LOOKUP_COUNTERS.items()
    }
