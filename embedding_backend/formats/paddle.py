"""Paddle's parameter-server tables: MemorySparseTable here, and the old format beside it.

A line is `id slot unseen_days delta_score show click embed_w <state>`, and, once the id's score
has reached embedx_threshold, `<embedx> <state>`. Until then Paddle serves embedx as zeros.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats import paddle_old
from embedding_backend.formats.admission import admit
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.paddle_text import Lines, ShardWatch, read_lines
from embedding_backend.formats.source import Format, Found, Rule, SourceTable, in_order, some
from embedding_backend.formats.stored import finite
from embedding_backend.store.schema import MAX_WIDTH, Table
from embedding_backend.store.writer import Chunk, chunk_rows

_PART = re.compile(r"part-\d{3,}-(\d{5,})(\.gz)?")
_SHOW, _FIXED = 4, 7  # where show, click and embed_w start, and end
_STATE: dict[str, Callable[[int], int]] = {  # the optimiser's values for a given width
    "naive": lambda _: 0,
    "adagrad": lambda _: 1,
    "std_adagrad": lambda width: width,
    "adam": lambda width: 2 * width + 2,
    "shared_adam": lambda _: 4,
}
_SCORE_OPTIONS = ("min_score", "embedx_threshold", "nonclk_coeff", "click_coeff")
_ROW_OPTIONS = ("accessor", "embedx_dim", "rule", "embedx_rule")


class _Rows:
    """Turns lines into the vectors that Paddle's lookup returns."""

    def __init__(self, folder: Path, options: FormatOptions) -> None:
        accessor = options.choice("accessor", ("ctr", "sparse"))
        dim, rule = options.whole("embedx_dim", 0, MAX_WIDTH - 3), options.choice("rule", _STATE)
        if accessor is None or dim is None or rule is None:
            raise InputError(
                f"{folder}: Paddle's files do not record their layout. Give --option "
                f"accessor=ctr|sparse --option embedx_dim=N --option rule={'|'.join(_STATE)}"
            )
        self._dim = dim
        self._short = _FIXED + _STATE[rule](1)
        self._long = self._short + dim + _STATE[options.choice("embedx_rule", _STATE) or rule](dim)
        self._lead = 3 if accessor == "ctr" else 1  # show and click are served too
        self.width = self._lead + dim
        self._least, self._threshold, miss, click = map(options.number, _SCORE_OPTIONS)
        self._miss = np.float32(0.1 if miss is None else miss)
        self._click = np.float32(1 if click is None else click)
        self.by_score = Rule(f"show/click score >= {self._least or 0:g}")
        self.embedx = Rule("embedx present (zeros otherwise)")
        self.rules = (self.embedx,) if self._least is None else (self.by_score, self.embedx)

    def chunk(self, lines: Lines, part: slice) -> Chunk:
        sizes = lines.sizes[part]
        if len(odd := np.flatnonzero((sizes != self._short) & (sizes != self._long))):
            lines.refuse(part.start + odd[0], self._misfit(int(sizes[odd[0]])))
        fixed = lines.columns(_SHOW, _FIXED - _SHOW, part)
        show, click = fixed[:, 0], fixed[:, 1]
        with np.errstate(all="ignore"):
            score = (show - click) * self._miss + click * self._click
        long = sizes == self._long
        if self._threshold is not None:
            long &= score >= np.float32(self._threshold)
        rows = np.zeros((len(sizes), self.width), np.float32)
        rows[:, : self._lead] = fixed[:, -self._lead :]
        present = part.start + np.flatnonzero(long)
        rows[long, self._lead :] = lines.columns(self._short, self._dim, present)
        chunk = finite(Chunk(rows, lines.ids[part], show), lines.path.parent.name, lines.path)
        if self._least is not None:
            keep = score >= np.float32(self._least)
            chunk, long = admit(chunk, keep, self.by_score), long[keep]
        self.embedx.seen += len(long)
        self.embedx.kept += int(long.sum())
        return chunk

    def _misfit(self, size: int) -> str:
        fits = [
            f"rule={rule} embedx_dim={dim}"
            for rule, state in _STATE.items()
            for dim in range(1, min(size, MAX_WIDTH))
            if _FIXED + state(1) + dim + state(dim) == size
        ]
        return (
            f"it has {size} values, but these options mean {self._short}, or {self._long} with "
            f"embedx. The line is damaged, or the options are wrong (it would fit: {some(fits, 5)})"
        )


def _recognises(files: Sequence[Path]) -> bool:
    return any(_PART.fullmatch(f.name) or paddle_old.BLOCK.fullmatch(f.name) for f in files)


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[Found]:
    folders: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        match = _PART.fullmatch(file.name)
        if match and (first := folders[file.parent].setdefault(int(match[1]), file)) != file:
            raise InputError(f"{first} and {file.name} are the same shard; remove the stale one")
    for folder, shards in folders.items():
        yield Found(folder.absolute().name, partial(_table, folder, shards, options))
    old = list(paddle_old.find(files, options))
    if old and not folders and (unused := [key for key in _SCORE_OPTIONS if options.text(key)]):
        raise InputError(f"--option {unused[0]} needs shows and clicks; the old format has none")
    yield from old


def _table(folder: Path, shards: dict[int, Path], options: FormatOptions) -> SourceTable:
    rows = _Rows(folder, options)
    numbers = in_order(shards, folder, "shard")
    watch = ShardWatch(folder, len(numbers), options.whole("shards", 1, 1 << 30))

    def chunks() -> Iterator[Chunk]:
        step = chunk_rows(rows.width)  # a short line may become a wide row
        for number in numbers:
            for lines in read_lines(shards[number]):
                watch.see(number, lines.ids)
                for start in range(0, len(lines.ids), step):
                    yield rows.chunk(lines, slice(start, start + step))
        watch.finish()

    table = Table(folder.absolute().name, rows.width, hashed=True)
    return SourceTable(table, chunks(), some(shards.values()), rows.rules)


FORMAT = Format(
    "Paddle",
    "part-000-00000 files, or NAME.block0.txt with NAME.block0.meta",
    _recognises,
    _find,
    (*_ROW_OPTIONS, *_SCORE_OPTIONS, "shards"),
)
