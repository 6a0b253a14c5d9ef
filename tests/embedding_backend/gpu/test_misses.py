"""How missed rows reach the GPU."""

import numpy as np
import pytest

from tests.support.devices import open_on
from tests.support.models import Twin, assert_same_bits, random_table


@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
def test_rows_of_mixed_sizes_are_each_aligned_for_their_own_loads(tmp_path, misses):
    twin = Twin([random_table("four", 200, 4), random_table("five", 200, 5)])
    tables = open_on("gpu", twin.write(tmp_path), "5%", misses=misses)
    ids = np.arange(80).reshape(40, 2)
    assert_same_bits(tables.pool(ids), twin.pool(ids))
