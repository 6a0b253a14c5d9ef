"""The files that earlier releases wrote; tests/data/README.md describes them."""

from pathlib import Path

KEPT = Path(__file__).parents[1] / "data/format-1"
