"""Reading ctrserve's counters from a running server's metrics page."""

import contextlib
import http.client
import re
from collections.abc import Iterator
from dataclasses import dataclass

from embedding_backend.base.errors import Error, InputError

LOOKUP_COUNTERS = {
    "hits": "ctrserve_cache_hits_total",
    "misses": "ctrserve_cache_misses_total",
    "unknown": "ctrserve_unknown_ids_total",
}

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True)
class Sample:
    name: str
    labels: dict[str, str]
    value: float


def samples(page: str) -> Iterator[Sample]:
    """The series on a page in Prometheus's text format."""
    for name, labels, value in _SAMPLE.findall(page):
        pairs = _LABEL.findall(labels)
        yield Sample(
            name, {key: _ESCAPE.sub(_unescaped, text) for key, text in pairs}, float(value)
        )


def _unescaped(escape: re.Match[str]) -> str:
    return "\n" if escape[1] == "n" else escape[1]


class Scraper:
    """Reads HOST:METRICS_PORT over one connection, so a load balancer keeps it on one server."""

    def __init__(self, address: str) -> None:
        self._address = address.removeprefix("http://").removesuffix("/metrics").rstrip("/")
        host, _, port = self._address.rpartition(":")
        if not re.fullmatch(r"[^/\s]+", host) or not port.isdecimal() or int(port) >= 1 << 16:
            raise InputError(f"the metrics address must be HOST:PORT, not {address!r}")
        self._connection = http.client.HTTPConnection(self._address, timeout=10)

    def samples(self) -> Iterator[Sample]:
        return samples(self._page())

    def lookup_totals(self, model: str) -> dict[str, int]:
        """Hits, misses and unknown ids of a model, over its tables, versions and instances."""
        own = [sample for sample in self.samples() if sample.labels.get("model") == model]
        return {
            key: round(sum(sample.value for sample in own if sample.name == name))
            for key, name in LOOKUP_COUNTERS.items()
        }

    def close(self) -> None:
        self._connection.close()

    def _page(self) -> str:
        reused = self._connection.sock is not None
        try:
            self._connection.request("GET", "/metrics")
            reply = self._connection.getresponse()
            page = reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if reused:  # an idle connection may have been dropped
                return self._page()
            raise Error(f"no metrics page answers at {self._address}: {error!r}") from error
        if reply.status != http.client.OK:
            raise Error(f"{self._address} has no metrics page (HTTP {reply.status})")
        return page


def lookup_totals(address: str, model: str) -> dict[str, int]:
    """Hits, misses and unknown ids of a model, over all its tables, from HOST:METRICS_PORT."""
    with contextlib.closing(Scraper(address)) as scraper:
        return scraper.lookup_totals(model)
