"""Series on Triton's metrics page, updated only where a value has changed."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend.base.arrays import Array

_COUNTER_ENDINGS = ("_total", "_bucket", "_count", "_sum")


def instance_labels(args: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that every series of this process has, from Triton's arguments to it.

    No two processes may share a series, since Triton frees it when the first of them unloads. An
    instance's name is not enough for that, since a reload briefly runs two of the same name.
    """
    return {"model": args["model_name"], "version": args["model_version"], "pid": str(os.getpid())}


class Family:
    """One metric, with a series for each set of labels.

    As in Prometheus, the end of its name says whether it is a counter; otherwise it is a gauge.
    """

    def __init__(self, name: str, meaning: str, labels: Sequence[Mapping[str, str]]) -> None:
        is_counter = name.endswith(_COUNTER_ENDINGS)
        kind = pb_utils.MetricFamily.COUNTER if is_counter else pb_utils.MetricFamily.GAUGE
        self._family: Any = pb_utils.MetricFamily(f"ctrserve_{name}", meaning, kind)
        self._series = [self._family.Metric(labels=dict(each)) for each in labels]
        self._sent = np.zeros(len(labels))

    def update(self, values: Array | Sequence[float]) -> int:
        """Bring each series to its value, in order, and return how many had changed."""
        change = np.asarray(values, np.float64) - self._sent
        changed = np.flatnonzero(change).tolist()
        for number in changed:
            self._series[number].increment(change[number])
            self._sent[number] = values[number]
            time.sleep(0)  # an update holds the GIL; a batch should wait for one at most
        return len(changed)

    def close(self) -> None:
        self._series.clear()  # Triton requires series to go before their family
        self._family = None


class Histogram:
    """A Prometheus histogram made of counters: Triton's own costs a round trip per observation."""

    def __init__(
        self, name: str, meaning: str, labels: Mapping[str, str], bounds: Sequence[float]
    ) -> None:
        # The largest bound is first, so that a scrape during an update sees counts rise with `le`.
        self._bounds = sorted(bounds, reverse=True)
        limits = ["+Inf", *(f"{bound:g}" for bound in self._bounds)]
        self._counts, self._sum = np.zeros(len(limits)), 0.0
        self._families = (
            Family(f"{name}_bucket", meaning, [{**labels, "le": limit} for limit in limits]),
            Family(f"{name}_count", meaning, [labels]),
            Family(f"{name}_sum", meaning, [labels]),
        )

    def observe(self, values: Array) -> None:
        """Count some values. They reach the page at the next `update`."""
        self._counts += [values.size, *(np.count_nonzero(values <= b) for b in self._bounds)]
        # A user's graph may score below 0 or infinitely, and a counter cannot fall.
        self._sum += max(0.0, float(values[np.isfinite(values)].sum(dtype=np.float64)))

    def update(self) -> int:
        """Send the counts to the page, and return how many series had changed."""
        buckets, count, total = self._families
        return (
            buckets.update(self._counts)
            + count.update(self._counts[:1])
            + total.update([self._sum])
        )

    def close(self) -> None:
        for family in self._families:
            family.close()
