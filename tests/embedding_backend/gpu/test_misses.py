"""How missed rows reach the GPU."""

import logging
import threading

import numpy as np
import pytest

from embedding_backend.gpu import staged
from tests.support.devices import gpu, open_on
from tests.support.models import Twin, assert_same_bits, random_table


@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
def test_rows_of_mixed_sizes_are_each_aligned_for_their_own_loads(tmp_path, misses):
    twin = Twin([random_table("four", 200, 4), random_table("five", 200, 5)])
    tables = open_on("gpu", twin.write(tmp_path), "5%", misses=misses)
    ids = np.arange(80).reshape(40, 2)
    assert_same_bits(tables.pool(ids), twin.pool(ids))


@pytest.mark.parametrize(("large_pages", "device_index"), [(True, False), (False, True)])
def test_the_options_of_zero_copy_change_no_vector(mixed, large_pages, device_index):
    twin, folder = mixed
    tables = open_on("gpu", folder, "5%", large_pages=large_pages, device_index=device_index)
    request = twin.request(np.random.default_rng(0), 12)
    assert_same_bits(tables.pool(*request), twin.pool(*request))


@pytest.mark.parametrize(("free_bytes", "fits"), [(1 << 20, True), (40_000, False)])
def test_an_index_is_on_the_device_if_it_fits(tmp_path, monkeypatch, caplog, free_bytes, fits):
    monkeypatch.setattr(type(gpu()), "free_bytes", lambda _: free_bytes)
    folder = Twin([random_table("t", 2000, 4, hashed=True)]).write(tmp_path)
    with caplog.at_level(logging.INFO):
        cache = open_on("gpu", folder, "5%", device_index=True).lookup.cache
    assert (cache.pinned_bytes == 2000 * 16) == fits
    assert ("bytes on the GPU, besides the cache" if fits else "stay on the host") in caplog.text


def test_with_large_pages_misses_are_fetched_page_by_page(tmp_path):
    data = random_table("t", 20_000, 128)  # five pages
    tables = open_on("gpu", Twin([data]).write(tmp_path), 0, large_pages=True)
    ids = np.random.default_rng(0).choice(data.ids, 50, replace=False)
    tables.rows("t", ids)
    scratch = tables.lookup.workspace.device_ids(128).scratch
    fetched = scratch.wanted[1::2][scratch.order[:50].long()].cpu().numpy()
    pages = (int(tables.lookup.cache.extents[0]) + 512 * fetched) >> 21
    assert sorted(fetched) == sorted(ids)
    assert np.count_nonzero(np.diff(pages)) == len(set(pages)) - 1 >= 4


def test_threads_share_a_staged_gather_piece_by_piece(mixed, monkeypatch):
    twin, folder = mixed
    tables = open_on("gpu", folder, 0, misses="staged", threads=3)
    copy_rows, gatherers, two_have_come = staged.copy_rows, set(), threading.Event()

    def waiting_for_a_helper(*arguments):
        gatherers.add(threading.get_ident())
        if len(gatherers) > 1:
            two_have_come.set()
        assert two_have_come.wait(60)
        copy_rows(*arguments)

    monkeypatch.setattr(staged, "PIECE_BYTES", 200)
    monkeypatch.setattr(staged, "copy_rows", waiting_for_a_helper)
    request = twin.request(np.random.default_rng(0), 12, ragged=True)
    assert_same_bits(tables.pool(*request), twin.pool(*request))
