"""Reading arrays in windows."""

import mmap

import numpy as np

from embedding_backend.native import mapped_file


def test_windows_hold_every_value_and_leave_the_array_intact(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_file, "WINDOW_BYTES", 4096)
    values = np.arange(5000)
    values.tofile(tmp_path / "values")
    mapped = mapped_file.map_file(tmp_path / "values").view(np.int64)
    anonymous = np.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE), np.int64)
    anonymous[:] = values
    for array in (mapped, anonymous):
        parts = [part.copy() for part in mapped_file.read_in_windows(array[3:])]
        assert len(parts) == 10
        np.testing.assert_array_equal(np.concatenate(parts), values[3:])
        np.testing.assert_array_equal(array, values)
