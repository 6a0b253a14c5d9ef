"""Every kernel compiles for A100 and H100, with the arguments that real lookups give it."""

from tests.support.devices import open_on
from tests.support.gpu_compiler import compile_launches, noting_launches
from tests.support.models import Twin, random_table

KERNELS = {"probe", "search", "arrange", "fetch", "pool", "touch", "bid", "settle", "fill"}


def test_kernels_compile(mixed, tmp_path, monkeypatch):
    wide = Twin([random_table("wide", 100, 128)]).write(tmp_path)
    monkeypatch.setattr("embedding_backend.gpu.setup.check_lookup", lambda *_: None)
    with noting_launches() as launches:
        for folder, strategy in ((wide, "adaptive"), (mixed[1], "custom"), (wide, "epoch-lfu")):
            options = {"eviction": strategy, "large_pages": strategy == "custom"}
            tables = open_on("gpu", folder, "30%", cuda_graphs=False, **options)
            tables.pool([[1] * tables.layout.ids_per_row])
    assert {name for _, name, _ in launches} == KERNELS
    for _, name, arguments, ptx in compile_launches(launches):
        assert "fma." not in ptx, "a fused multiply-add would round differently from the CPU"
        if arguments.get("WIDTH") == 128 or arguments.get("LONGEST") == 512:
            assert "ld.global.v4" in ptx, f"{name} does not read rows 16 bytes at a time"
