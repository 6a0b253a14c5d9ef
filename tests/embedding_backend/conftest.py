from dataclasses import replace

import numpy as np
import pytest

from embedding_backend.store.schema import Feature
from tests.support.models import Twin, random_table


def with_priorities(data):
    rng = np.random.default_rng(len(data.ids))
    return replace(data, priorities=rng.integers(0, 1 << 32, len(data.ids), dtype=np.uint32))


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """One of everything: (twin, folder)."""
    tables = [
        random_table("user", 700, 8, hashed=True, default=(0.25,)),
        random_table("item", 500, 8, padding_id=0),
        random_table("half", 300, 5, hashed=True, dtype="fp16", default=(1, 2, 3, 4, 0.1)),
        random_table("wrapped", 400, 20, dtype="int8", modulo=True),
        random_table("tiny", 7, 8, hashed=True, padding_id=-1),
        random_table("empty", 0, 8, hashed=True, default=(-1.5,)),
    ]
    features = [
        Feature("user", "user"),
        Feature("item", "item"),
        Feature("half", "half", "mean", bag=3),
        Feature("history", "item", "mean", bag=2),
        Feature("wrapped", "wrapped", bag=2),
        Feature("tiny", "tiny"),
        Feature("empty", "empty"),
    ]
    twin = Twin(map(with_priorities, tables), features)
    return twin, twin.write(tmp_path_factory.mktemp("mixed"))
