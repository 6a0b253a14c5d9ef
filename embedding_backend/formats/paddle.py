"""The reader of Paddle's MemorySparseTable. `paddle_old` reads the format that came before it.

A *short* line is `id slot unseen_days delta_score show click embed_w <state>`. Once the id's
show/click score has reached embedx_threshold, a *long* line adds `<embedx> <state>`. Until then
Paddle serves embedx as zeros.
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
from embedding_backend.formats.paddle_text import Lines, ShardCountCheck, read_lines
from embedding_backend.formats.parts import require_finite
from embedding_backend.formats.source import (
    AdmissionRule,
    Format,
    FoundTable,
    SourceTable,
    shard_numbers,
    short_list,
)
from embedding_backend.store.schema import MAX_WIDTH, Table
from embedding_backend.store.writer import Chunk, chunk_rows

_PART = re.compile(r"part-\d{3,}-(\d{5,})(\.gz)?")
_SHOW = 4  # the position of show, which click and embed_w follow
_FIXED = 7  # how many values a line has up to and including embed_w
_STATE_SIZES: dict[str, Callable[[int], int]] = {  # values of optimiser state, by width
    "naive": lambda _: 0,
    "adagrad": lambda _: 1,
    "std_adagrad": lambda width: width,
    "adam": lambda width: 2 * width + 2,
    "shared_adam": lambda _: 4,
}
_SCORE_OPTIONS = ("min_score", "embedx_threshold", "nonclk_coeff", "click_coeff")
_ROW_OPTIONS = ("accessor", "embedx_dim", "rule", "embedx_rule")


class _LineDecoder:
    """A decoder from lines to the vectors that Paddle's lookup returns."""

    def __init__(self, folder: Path, options: FormatOptions) -> None:
        accessor = options.choice("accessor", ("ctr", "sparse"))
        dim = options.integer("embedx_dim", 0, MAX_WIDTH - 3)
        rule = options.choice("rule", _STATE_SIZES)
        if accessor is None or dim is None or rule is None:
            raise InputError(
                f"{folder}: Paddle's files do not record their layout. Give --option "
                f"accessor=ctr|sparse --option embedx_dim=N --option rule={'|'.join(_STATE_SIZES)}"
            )
        self._dim = dim
        self._short_size = _FIXED + _STATE_SIZES[rule](1)
        embedx_rule = options.choice("embedx_rule", _STATE_SIZES) or rule
        self._long_size = self._short_size + dim + _STATE_SIZES[embedx_rule](dim)
        # Before embedx a vector has embed_w, and with the ctr accessor show and click before that.
        self._leading = 3 if accessor == "ctr" else 1
        self.width = self._leading + dim
        self._min_score = options.number("min_score")
        self._embedx_threshold = options.number("embedx_threshold")
        nonclick_weight = options.number("nonclk_coeff")
        click_weight = options.number("click_coeff")
        self._nonclick_weight = np.float32(0.1 if nonclick_weight is None else nonclick_weight)
        self._click_weight = np.float32(1 if click_weight is None else click_weight)
        self._score_rule = AdmissionRule(f"show/click score >= {self._min_score or 0:g}")
        self._embedx_present = AdmissionRule("embedx present (zeros otherwise)")
        self.rules = (
            (self._embedx_present,)
            if self._min_score is None
            else (self._score_rule, self._embedx_present)
        )

    def chunk(self, lines: Lines, part: slice) -> Chunk:
        """Decode some of a block's lines, and drop those under the minimum show/click score."""
        sizes = lines.sizes[part]
        if len(wrong := np.flatnonzero((sizes != self._short_size) & (sizes != self._long_size))):
            lines.refuse(part.start + wrong[0], self._explain_size(int(sizes[wrong[0]])))
        fixed = lines.columns(_SHOW, _FIXED - _SHOW, part)
        show, click = fixed[:, 0], fixed[:, 1]
        with np.errstate(all="ignore"):
            show_click_score = (show - click) * self._nonclick_weight + click * self._click_weight
        has_embedx = sizes == self._long_size
        if self._embedx_threshold is not None:
            has_embedx &= show_click_score >= np.float32(self._embedx_threshold)
        rows = np.zeros((len(sizes), self.width), np.float32)
        rows[:, : self._leading] = fixed[:, -self._leading :]
        present = part.start + np.flatnonzero(has_embedx)
        rows[has_embedx, self._leading :] = lines.columns(self._short_size, self._dim, present)
        chunk = require_finite(
            Chunk(rows, lines.ids[part], show), lines.path.parent.name, lines.path
        )
        if self._min_score is not None:
            keep = show_click_score >= np.float32(self._min_score)
            chunk = admit(chunk, keep, self._score_rule)
            has_embedx = has_embedx[keep]
        self._embedx_present.seen += len(has_embedx)
        self._embedx_present.kept += int(has_embedx.sum())
        return chunk

    def _explain_size(self, size: int) -> str:
        """Explain a line of the wrong size, with the options that would fit it."""
        fits = [
            f"rule={rule} embedx_dim={dim}"
            for rule, state_size in _STATE_SIZES.items()
            for dim in range(1, min(size, MAX_WIDTH))
            if _FIXED + state_size(1) + dim + state_size(dim) == size
        ]
        return (
            f"it has {size} values, but these options mean {self._short_size}, or "
            f"{self._long_size} with embedx. The line is damaged, or the options are wrong "
            f"(it would fit: {short_list(fits, 5)})"
        )


def _recognises(files: Sequence[Path]) -> bool:
    return any(_PART.fullmatch(f.name) or paddle_old.BLOCK.fullmatch(f.name) for f in files)


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    folders: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if not (match := _PART.fullmatch(file.name)):
            continue
        first = folders[file.parent].setdefault(int(match[1]), file)
        if first != file:
            raise InputError(f"{first} and {file.name} are the same shard; remove the stale one")
    for folder, shards in folders.items():
        yield FoundTable(folder.absolute().name, partial(_table, folder, shards, options))
    old = list(paddle_old.find(files, options))
    unused = [key for key in _SCORE_OPTIONS if options.text(key)]
    if old and not folders and unused:
        raise InputError(f"--option {unused[0]} needs shows and clicks; the old format has none")
    yield from old


def _table(folder: Path, shards: dict[int, Path], options: FormatOptions) -> SourceTable:
    decoder = _LineDecoder(folder, options)
    numbers = shard_numbers(shards, folder, "shard")
    shard_check = ShardCountCheck(folder, len(numbers), options.integer("shards", 1, 1 << 30))

    def chunks() -> Iterator[Chunk]:
        step = chunk_rows(decoder.width)  # a short line may become a wide row
        for number in numbers:
            for lines in read_lines(shards[number]):
                shard_check.observe(number, lines.ids)
                for start in range(0, len(lines.ids), step):
                    yield decoder.chunk(lines, slice(start, start + step))
        shard_check.finish()

    table = Table(folder.absolute().name, decoder.width, hashed=True)
    return SourceTable(table, chunks(), short_list(shards.values()), decoder.rules)


FORMAT = Format(
    title="Paddle",
    expects="part-000-00000 files, or NAME.block0.txt with NAME.block0.meta",
    recognises=_recognises,
    find=_find,
    options=(*_ROW_OPTIONS, *_SCORE_OPTIONS, "shards"),
)
