"""Benchmarks and load tests."""

import serving  # noqa: F401  (It turns off ONNX Runtime's telemetry, before any import of that.)
