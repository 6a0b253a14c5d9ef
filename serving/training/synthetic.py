"""A generated click log in Criteo's format, for the demo and for tests."""

from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.files import atomic_write
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS

# Clicks follow one fixed rule, so a model trained on one seed's log can score another's.
_RULE_SEED = 2014
_VOCABULARIES = np.geomspace(4, 100_000, len(ID_COLUMNS)).astype(int)
_ZIPF_EXPONENT = 1.05
_EMPTY_SHARES = (0.0, 0.05, 0.0, 0.3)  # of a column's fields; the columns take these in turn
_BASE_LOGIT = -1.5
_DENSE_EFFECT = 0.3  # standard deviations of the weights in the logit
_ID_EFFECT = 0.25
_CHUNK_ROWS = 20_000


def write_synthetic_log(path: Path, rows: int, seed: int) -> None:
    """Write labelled tab-separated rows with Zipf-distributed ids; the seed fixes the bytes."""
    random = np.random.default_rng(seed)
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="ascii", newline="\n") as file,
    ):
        for start in range(0, rows, _CHUNK_ROWS):
            columns = _columns(min(_CHUNK_ROWS, rows - start), random)
            file.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))


def _columns(rows: int, random: np.random.Generator) -> list[list[str]]:
    """Draw rows as columns of text: the label, the counts and then the ids."""
    rule = np.random.default_rng(_RULE_SEED)
    logits = np.full(rows, _BASE_LOGIT)
    columns: list[list[str]] = []

    def add(values: Array, spec: str, effects: Array) -> None:
        """Add a column with some fields empty. The others add their `effects` to the logits."""
        present = random.random(rows) >= _EMPTY_SHARES[len(columns) % len(_EMPTY_SHARES)]
        logits[present] += (effects - effects.mean())[present]
        distinct, index = np.unique(values, return_inverse=True)
        texts = np.array([format(value, spec) for value in distinct.tolist()], dtype=object)
        columns.append(np.where(present, texts[index], "").tolist())

    for _ in DENSE_COLUMNS:
        level = random.standard_normal(rows)
        counts = np.exp(rule.uniform(1.5, 5) + level).astype(np.int64) - 1
        add(counts, "d", rule.normal(0, _DENSE_EFFECT) * level)
    for size in _VOCABULARIES:
        popularity = np.arange(1, size + 1) ** -_ZIPF_EXPONENT
        ranks = random.choice(size, rows, p=popularity / popularity.sum())
        add(rule.integers(1, 2**32, size)[ranks], "08x", rule.normal(0, _ID_EFFECT, size)[ranks])
    clicked = random.random(rows) < 1 / (1 + np.exp(-logits))
    return [np.where(clicked, "1", "0").tolist(), *columns]
