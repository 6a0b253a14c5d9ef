"""The library on disk, and programs among threads and processes."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

from embedding_backend.base import threads
from serving.compiler import library
from serving.compiler.targets import AVX2
from serving.convert.graph import Builder
from tests.support.compiled import compiled, model_of

FORKS_AND_OUTLIVES_THE_MAIN_THREAD = """
import os, threading
import numpy as np
from serving.convert.graph import Builder
from tests.support.compiled import compiled, model_of

graph, inputs = Builder(), {"x": np.ones((400, 512), np.float32)}
graph.op("MatMul", "x", np.ones((512, 512), np.float32), output="y")
program = compiled(model_of(graph, inputs, ["y"]), threads=2)

def score(where):
    print(where, program.run(inputs)["y"].min(), flush=True)

def score_last():
    threading.main_thread().join()
    score("last")

score("first")
if not os.fork():
    score("child")
    os._exit(0)
os.wait()
threading.Thread(target=score_last).start()
"""


def test_a_program_with_threads_scores_in_a_child_and_after_the_main_thread():
    command = [sys.executable, "-c", FORKS_AND_OUTLIVES_THE_MAIN_THREAD]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == ["first 512.0", "child 512.0", "last 512.0"], done.stderr


def test_no_part_runs_twice_if_a_thread_cannot_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    ran = []
    parts = [lambda number=number: ran.append(number) is None for number in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert threads.run_together(parts, 99) == [True] * 3
    threads._helpers(98).submit(int).result()  # A thread now starts, and empties the queue first.
    assert ran == [0, 1, 2]


def test_a_program_keeps_its_library_alive():
    graph, x = Builder(), np.ones((2, 3), np.float32)
    library.open_library.cache_clear()
    program = compiled(model_of(graph, {"x": x}, [graph.op("Neg", "x", output="y")]))
    library.open_library.cache_clear()  # as when another thread's library takes its place
    gc.collect()
    np.testing.assert_array_equal(program.run({"x": x})["y"], -x)


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_damaged_library_is_compiled_again(tmp_path, monkeypatch, kept):
    results = iter([b"the first code", b"the second code"])
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(library, "_compile", lambda _: next(results))
    assert library.object_code(AVX2) == library.object_code(AVX2) == b"the first code"
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert library.object_code(AVX2) == library.object_code(AVX2) == b"the second code"
