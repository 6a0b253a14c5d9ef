"""What a whole graph's conversion tells its user."""

from collections.abc import Iterator

from rich.filesize import decimal

from embedding_backend.formats.source import short_list
from serving.convert.named.pipeline import ConvertedGraph


def summary(converted: ConvertedGraph) -> Iterator[str]:
    """Yield the lines of the summary."""
    info, tables = converted.info, converted.schema.tables
    size = decimal(sum(table.rows * table.row_bytes for table in tables))
    yield f"Wrote {converted.folder}, with {size} of tables."
    for title, tensors in (("Inputs", info.signature.inputs), ("Outputs", info.signature.outputs)):
        yield f"{title}:"
        yield from (f"  {tensor}" for tensor in tensors)
    yield from info.encoding_lines()
    yield from info.sharing_lines()
    yield from converted.notes
    yield "Tables:"
    for table in tables:
        kind = "hashed" if table.hashed else "direct"
        yield f"  {table.name}: {table.rows:,} rows {table.width} wide, {kind}, {table.dtype}"
    yield info.batching_sentence
    if converted.tied:
        yield (
            f"Tied tables, whose weights also stay in the graph: {short_list(converted.tied, 30)}. "
            "`ctrserve update` cannot change them."
        )
    if converted.large_constants:
        yield "Large constants that stay in the graph, outside the cache:"
    for name, array in converted.large_constants.items():
        yield f"  {name}: {array.dtype} {list(array.shape)}, {decimal(array.nbytes)}"
    yield "An id that the graph would refuse is unknown, and reads its table's default vector."
    if converted.largest_error is None:
        yield "The cut matches the source graph on its own rows; the rows from elsewhere read back."
        if converted.rounding:
            yield f"Rounding moved sampled values by up to {converted.rounding:.1e}."
    elif converted.rounding:
        yield (
            f"Rounding moved sampled values by up to {converted.rounding:.1e}, and the outputs by "
            f"{converted.largest_error:.1e}."
        )
    else:
        yield f"Its outputs are within {converted.largest_error:.0e} of the source's."
