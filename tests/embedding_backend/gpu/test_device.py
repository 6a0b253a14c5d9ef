"""Sharing GPUs: among instances, among models that load at once, and with other programs."""

import contextlib
import ctypes
import gc
import os
import subprocess
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from embedding_backend import DeviceError
from embedding_backend.gpu import device, setup
from embedding_backend.options import TableOptions
from embedding_backend.tiers import open_tiers
from tests.support.devices import gpu
from tests.support.models import Twin, random_table

FREE_BYTES = 400_000
DRIVER = """
#include <stdlib.h>
size_t held;
int cuMemHostAlloc(void **address, size_t size, int flags) {
    if (size > 8 << 20) return 2;
    held = size;
    return posix_memalign(address, 4096, size);
}
int cuMemFreeHost(void *address) { held = 0; free(address); return 0; }
"""


class TwoGpus(threading.local):
    """Stands in for `torch.cuda`. Each thread starts on GPU 0, and using a GPU opens a context."""

    current = 0

    def __init__(self, contexts):
        self.contexts = contexts

    def Stream(self, own):
        return types.SimpleNamespace(number=own.index, synchronize=lambda: None)

    def Event(self):
        return None

    @contextlib.contextmanager
    def device(self, number):
        previous, self.current = self.current, number
        yield
        self.current = previous  # torch goes back without opening a context.

    def current_device(self):
        return self.current

    def current_stream(self, number):
        return self.Stream(torch.device("cuda", number))

    def set_stream(self, stream):
        self.current = stream.number
        self.contexts.add(stream.number)


@pytest.fixture
def contexts(monkeypatch):
    opened = set()
    monkeypatch.setattr(device, "_cuda", TwoGpus(opened))
    monkeypatch.setattr(device, "show_driver_to_compiler", lambda: None)
    return opened


def test_no_thread_opens_a_context_on_another_gpu(contexts):
    second = device.Gpu("cuda:1")

    def use():
        with second.active():
            within = device._cuda.current_device()
        return within, device._cuda.current_device()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == (1, 0)
    assert contexts == {1}


@pytest.mark.usefixtures("contexts")
def test_no_garbage_is_collected_during_a_capture():
    device._cuda.CUDAGraph, collecting = mock.Mock, []
    device.Gpu("cuda:0").capture(lambda: collecting.append(gc.isenabled()))
    assert (collecting, gc.isenabled()) == ([False], True)


@pytest.mark.usefixtures("contexts")
def test_memory_from_the_driver_is_whole_large_pages_and_is_given_back(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER.encode(), check=True
    )
    monkeypatch.setattr(device, "DRIVER", os.fspath(library))
    held, own = ctypes.c_size_t.in_dll(ctypes.CDLL(library), "held"), device.Gpu("cuda:0")
    rows = np.arange(600_000, dtype=np.float32).reshape(-1, 4)
    copy = own.pinned_copy(rows, large_pages=True)
    assert (copy.tobytes(), held.value) == (rows.tobytes(), 4 << 20)
    del copy
    gc.collect()
    assert held.value == 0
    with pytest.raises(DeviceError, match="could not pin 9,000,000 bytes"):
        own.pinned_copy(np.zeros(9_000_000, np.uint8), large_pages=True)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return what loads a cache of automatic size on a small GPU, and gives that size."""
    folder, taken = Twin([random_table("t", 20_000, 8)]).write(tmp_path), []
    all_have_asked, allocate = threading.Barrier(3), setup.DeviceCache

    def slow_cache(own, store, geometry, *arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            all_have_asked.wait(0.5)  # Unless they take turns, three loads all get here.
        taken.append(geometry.bytes)
        return allocate(own, store, geometry, *arguments)

    monkeypatch.setattr(setup, "DeviceCache", slow_cache)
    monkeypatch.setattr(setup, "check_lookup", lambda *_: None)
    monkeypatch.setattr(type(gpu()), "free_bytes", lambda _: FREE_BYTES - sum(taken))
    return lambda **options: (
        setup.gpu_lookup(open_tiers(folder, TableOptions(**options)), gpu()).cache_bytes
    )


def test_an_automatic_cache_is_shared_only_with_the_instances_on_its_gpu(load):
    assert load(instances=8, instances_on_gpu=2) == pytest.approx(FREE_BYTES / 4, rel=0.01)


def test_models_that_load_at_once_do_not_count_the_same_memory_as_free(load):
    with ThreadPoolExecutor(3) as threads:
        sizes = sorted(threads.map(lambda _: load(), range(3)))
    assert sizes == pytest.approx([FREE_BYTES / share for share in (8, 4, 2)], rel=0.01)
