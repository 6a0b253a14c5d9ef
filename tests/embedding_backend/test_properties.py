"""Promises 1 and 2 over generated models, caches and traffic."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedding_backend.cache.strategies import STRATEGIES
from embedding_backend.store.schema import Feature
from tests.support.devices import ON_GPU, open_on
from tests.support.models import Twin, assert_same_bits, random_table

# Few forms, since each is a compilation; between them they have every codec and column block.
FORMS = [(8, "fp32"), (5, "fp16"), (20, "int8"), (1, "fp32"), (131, "fp32")]


@st.composite
def models(draw):
    tables = []
    for number in range(draw(st.integers(1, 3))):
        width, dtype = draw(st.sampled_from(FORMS))
        kind = draw(st.sampled_from([{"hashed": True}, {}, {"modulo": True}]))
        tables.append(
            random_table(
                f"t{number}",
                draw(st.sampled_from([1, 17, 90, 400])),
                width,
                dtype=dtype,
                default=(draw(st.sampled_from([0.0, -0.3])),),
                padding_id=draw(st.sampled_from([None, 0, -1])),
                **kind,
            )
        )
    names = st.sampled_from([data.table.name for data in tables])
    poolings, bags = st.sampled_from(["sum", "mean"]), st.integers(0, 3)
    count = draw(st.integers(1, 4))
    return Twin(
        tables, [Feature(f"f{n}", draw(names), draw(poolings), draw(bags)) for n in range(count)]
    )


caches = st.one_of(st.integers(0, 100).map("{}%".format), st.integers(0, 60_000))


@pytest.mark.parametrize(("device", "examples"), [("cpu", 150), ("gpu", 8)])
def test_any_cache_is_invisible_and_holds_only_known_ids(device, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(
        models(),
        caches,
        st.sampled_from(STRATEGIES[:5]),
        st.sampled_from(["staged", "zero-copy"]),
        st.integers(0, 1 << 30),
    )
    def holds(twin, cache, eviction, misses, seed):
        rng = np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as folder:
            tables = open_on(
                device, twin.write(Path(folder)), cache, eviction=eviction, misses=misses
            )
            looked_up = 0
            for turn in range(6 if device == "cpu" or ON_GPU else 3):
                request = twin.request(
                    rng, int(rng.integers(1, 30)), ragged=turn % 2 == 1, longest=7
                )
                assert_same_bits(tables.pool(*request), twin.pool(*request))
                looked_up += sum(len(bag) for _, _, bag in twin.bags(*request))
        stats = tables.stats().values()
        assert sum(s["hits"] + s["misses"] + s["unknown"] for s in stats) == looked_up
        if (hot := tables.lookup.hot_set()) is not None:
            for table, key in zip(hot.tables.tolist(), hot.ids.tolist(), strict=True):
                assert twin.row(tables.names[table], key) is not None
        if isinstance(cache, int):
            assert tables.lookup.cache_bytes <= cache
        else:
            rows = sum(len(data.ids) for data in twin.tables.values())
            assert sum(s["cached_rows"] for s in stats) <= rows * int(cache[:-1]) / 100

    holds()
