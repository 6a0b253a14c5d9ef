"""Reading ctrserve's counters from a running server's metrics page."""

import contextlib
import http.client
import io
import re
from collections.abc import Iterator

from prometheus_client.parser import text_fd_to_metric_families
from prometheus_client.samples import Sample

from embedding_backend.base.errors import Error, InputError

LOOKUP_COUNTERS = {
    "hits": "ctrserve_cache_hits_total",
    "misses": "ctrserve_cache_misses_total",
    "unknown": "ctrserve_unknown_ids_total",
}


def samples(page: str, prefix: str | tuple[str, ...] = "") -> Iterator[Sample]:
    """Parse the series on a page whose names start with `prefix`. Parsing the rest takes time."""
    # Without the TYPE comments, the parser does not add `_total` to the names of counters.
    lines = (line for line in page.split("\n") if line.startswith(prefix) and line[:1] != "#")
    for family in text_fd_to_metric_families(io.StringIO("\n".join(lines))):
        yield from family.samples


class Scraper:
    """A reader of one metrics page. It keeps its connection, and so stays on one server."""

    def __init__(self, address: str, timeout: float = 10) -> None:
        self._address = address.removeprefix("http://").removesuffix("/metrics").rstrip("/")
        host, _, port = self._address.rpartition(":")
        if not re.fullmatch(r"[^/\s]+", host) or not port.isdecimal() or int(port) >= 1 << 16:
            raise InputError(f"the metrics address must be HOST:PORT, not {address!r}")
        self._connection = http.client.HTTPConnection(self._address, timeout=timeout)

    def samples(self, prefix: str | tuple[str, ...] = "") -> Iterator[Sample]:
        """Fetch the page, and parse the series whose names start with `prefix`."""
        return samples(self.page(), prefix)

    def lookup_totals(self, model: str) -> dict[str, int]:
        """Sum a model's hits, misses and unknown ids over its tables, versions and instances."""
        counted = self.samples(tuple(LOOKUP_COUNTERS.values()))
        own = [sample for sample in counted if sample.labels.get("model") == model]
        return {
            key: round(sum(sample.value for sample in own if sample.name == name))
            for key, name in LOOKUP_COUNTERS.items()
        }

    def close(self) -> None:
        self._connection.close()

    def page(self) -> str:
        """Fetch the page's text."""
        reused = self._connection.sock is not None
        try:
            self._connection.request("GET", "/metrics")
            reply = self._connection.getresponse()
            page = reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if reused:  # an idle connection may have been dropped
                return self.page()
            raise Error(f"no metrics page answers at {self._address}: {error!r}") from error
        if reply.status != http.client.OK:
            raise Error(f"{self._address} has no metrics page (HTTP {reply.status})")
        return page


def lookup_totals(address: str, model: str) -> dict[str, int]:
    """Fetch a model's total hits, misses and unknown ids from HOST:METRICS_PORT."""
    with contextlib.closing(Scraper(address)) as scraper:
        return scraper.lookup_totals(model)
