"""A writer of each table format, made from its layout, and helpers to read the tables back.

A writer returns the format's --from name and the options that its files need.
"""

import gzip
import json
import struct
import zlib

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch

from embedding_backend.formats.registry import read_tables

STATE = {
    "naive": lambda _: 0,
    "adagrad": lambda _: 1,
    "std_adagrad": lambda width: width,
    "adam": lambda width: 2 * width + 2,
    "shared_adam": lambda _: 4,
}
TF_TYPES = {"float32": 1, "float64": 2, "int32": 3, "int64": 9, "float16": 19}
SOK_TYPES = ["int32", "int64", "uint32", "uint64", "float16", "float32", "float64"]


def random_rows(count=40, width=3, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(-(1 << 63), (1 << 63) - 1, count)
    ids[:4] = [-5, 0, (1 << 63) - 1, -(1 << 63)][:count]
    return ids, rng.standard_normal((count, width)).astype(np.float32)


def contents(source):
    """Read a table into {id: row} and {id: count}."""
    rows, counts = {}, {}
    for chunk in source.chunks:
        ids = range(len(rows), len(rows) + len(chunk.rows)) if chunk.ids is None else chunk.ids
        rows.update(zip(map(int, ids), chunk.rows.tolist(), strict=True))
        if chunk.counts is not None:
            counts.update(zip(map(int, ids), chunk.counts.tolist(), strict=True))
    return rows, counts


def read(path, kind=None, **options):
    """Read the tables at a path into {table: {id: row}}."""
    return {item.table.name: contents(item)[0] for item in read_tables(path, kind, options)}


def as_dict(ids, rows):
    return dict(zip(np.asarray(ids).tolist(), np.float32(rows).tolist(), strict=True))


def split(ids, rows, shards):
    """Divide ids and their rows among shards, by `id % shards`."""
    shard_of_id = ids.view(np.uint64) % np.uint64(shards)
    return [(ids[shard_of_id == n], rows[shard_of_id == n]) for n in range(shards)]


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(key, value):
    """Encode one protobuf field: an integer, or length-delimited bytes."""
    if isinstance(value, int):
        return varint(key << 3) + varint(value)
    return varint(key << 3 | 2) + varint(len(value)) + value


def hugectr_model(folder, ids, rows, shards=1):
    folder = folder / "wdl0_sparse_500.model"
    folder.mkdir()
    ids.tofile(folder / "key")
    rows.tofile(folder / "emb_vector")
    if shards > 1:
        np.zeros(len(ids), np.uint64).tofile(folder / "slot_id")
    return "hugectr", {"dim": rows.shape[1]}


def hugectr_collection(folder, ids, rows, shards=1, more=()):
    folder = folder / "embedding_collection_0"
    folder.mkdir()
    tables = [(ids, rows), *more]
    count = len(tables)
    key_type = 1 if ids.dtype == np.int64 else 0
    (folder / "meta_data").write_bytes(
        struct.pack("<2i12x", count, key_type)
        + struct.pack(f"<{count}i", *range(count))
        + struct.pack(f"<{count}Q", *(len(keys) for keys, _ in tables))
        + struct.pack(f"<{count}i", *(values.shape[1] for _, values in tables))
    )
    for number, table in enumerate(tables):
        for kind, (stem, array) in enumerate(zip(("key", "weight"), table, strict=True), 1):
            header = struct.pack("<2i120x", kind, number)
            (folder / f"{stem}{number}").write_bytes(header + array.tobytes())
    return "hugectr", {}


def sok(folder, ids, rows, shards=1):
    for kind, (suffix, array) in enumerate({"key": ids, "weight": rows, "Adam-m": rows}.items()):
        code = SOK_TYPES.index(array.dtype.name)
        header = struct.pack(">256sI32sI", b" " * 256, kind, b" " * 32, code)
        (folder / f"emb_0-{suffix}").write_bytes(header + array.tobytes())
    return "sok", {"dim": rows.shape[1]}


def tfra_files(folder, ids, rows, shards=1, name="emb"):
    ranks = 2 if shards % 2 == 0 else 1
    for n, (keys, values) in enumerate(split(ids, rows, shards)):
        stem = f"{name}_mht_{n // ranks + 1}of{shards // ranks}_rank{n % ranks}_size{ranks}"
        keys.tofile(folder / f"{stem}-keys")
        values.tofile(folder / f"{stem}-values")
    return "tfra", {"dim": rows.shape[1]}


def tf_checkpoint(prefix, tensors, files=1):
    def crc(data):
        value = google_crc32c.value(data)
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    data, entries = [b""] * files, [(b"", field(1, files))]
    for n, (name, array) in enumerate(sorted(tensors.items())):
        shard, payload = n % files, array.tobytes()
        shape = b"".join(field(2, field(1, size)) for size in array.shape)
        entry = field(1, TF_TYPES[array.dtype.name]) + field(2, shape) + field(3, shard)
        entry += field(4, len(data[shard])) + field(5, len(payload)) + b"\x35" + crc(payload)
        entries.append((name.encode(), entry))
        data[shard] += payload
    index = bytearray()

    def block(pairs):
        body, last = b"", b""
        for key, value in pairs:
            shared = max(n for n in range(len(key) + 1) if last.startswith(key[:n]))
            sizes = (shared, len(key) - shared, len(value))
            body, last = body + b"".join(map(varint, sizes)) + key[shared:] + value, key
        body += struct.pack("<2I", 0, 1)
        handle = varint(len(index)) + varint(len(body))
        index.extend(body + b"\0" + crc(body + b"\0"))
        return handle

    blocks = [entries[start : start + 3] for start in range(0, len(entries), 3)]
    handles = [(pairs[-1][0], block(pairs)) for pairs in blocks]
    footer = (block([]) + block(handles)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    prefix.with_suffix(".index").write_bytes(index + footer)
    for shard, payload in enumerate(data):
        prefix.with_suffix(f".data-{shard:05}-of-{files:05}").write_bytes(payload)


def _in_checkpoint(folder, ids, rows, shards, table, state, **more):
    """Write a checkpoint with a sharded table, its optimiser's state and a dense layer.

    `table(n)` and `state(n)` give what the names of shard n's tensors start with.
    """
    tensors = {"dense/kernel": np.ones((2, 2), np.float32)}
    for n, (keys, values) in enumerate(split(ids, rows, shards)):
        tensors |= {table(n) + "keys": keys, table(n) + "values": values}
        tensors |= {state(n) + "keys": keys, state(n) + "values": values + 1}
        tensors |= {table(n) + suffix: make(keys) for suffix, make in more.items()}
    tf_checkpoint(folder / "model", tensors, files=min(shards, 2))


def tfra_tf1(folder, ids, rows, shards=1):
    names = ("scope/emb_mht_{}of{}-", "Adam/emb_Adam_m_mht_{}of{}-")
    table, state = (lambda n, name=name: name.format(n + 1, shards) for name in names)
    _in_checkpoint(folder, ids, rows, shards, table, state)
    return "tfra", {}


def tfra_tf2(folder, ids, rows, shards=1):
    table = "params/tables_of_emb-parameter/{}/.ATTRIBUTES/table-"
    state = "optimizer/m/tables_of_emb-parameter.Sm/{}/.ATTRIBUTES/table-"
    _in_checkpoint(folder, ids, rows, shards, table.format, state.format)
    return "tfra", {}


def deeprec(folder, ids, rows, shards=1):
    table = "emb/part_{}-" if shards > 1 else "emb-"
    state = table.replace("-", "/Adagrad-")
    more = {"freqs": lambda keys: keys % 7, "keys_filtered": lambda keys: keys[:2] ^ 1}
    _in_checkpoint(folder, ids, rows, shards, table.format, state.format, **more)
    return "deeprec", {}


def paddle_line(key, row, rule="adagrad", show=5, click=1, long=True):
    values = [0, 0, 1.5, show, click, row[0], *[9] * STATE[rule](1)]
    if long:
        values += [*row[1:], *[9] * STATE[rule](len(row) - 1)]
    return " ".join([str(int(key) % (1 << 64)), *(f"{value:.9g}" for value in values)]) + "\n"


def paddle(folder, ids, rows, shards=1):
    folder = folder / "000"
    folder.mkdir()
    rule = list(STATE)[len(ids) % len(STATE)]
    for n, shard in enumerate(split(ids, rows, shards)):
        text = "".join(paddle_line(*pair, rule) for pair in zip(*shard, strict=True)).encode()
        name = f"part-{n // 2:03}-{n:05}"
        if shards % 2:
            (folder / f"{name}.gz").write_bytes(gzip.compress(text))
        else:
            (folder / name).write_bytes(text)
    return "paddle", {"accessor": "sparse", "embedx_dim": rows.shape[1] - 1, "rule": rule}


def paddle_old(folder, ids, rows, shards=1, admitted=lambda _: 1):
    folder = folder / "emb.shard"
    folder.mkdir()
    width = rows.shape[1]
    end = ",\n" if shards % 2 else "\n"
    for n, (keys, values) in enumerate(split(ids, rows, shards)):
        lines = [
            f"{key % (1 << 64)}\t{key % 7}\t0\t{admitted(key)}\t"
            + ",".join(f"{value:.9g}" for value in [*row, *[9] * width, 0.01])
            for key, row in zip(keys.tolist(), values, strict=True)
        ]
        (folder / f"emb.block{n}.txt").write_text("".join(line + end for line in lines))
        (folder / f"emb.block{n}.meta").write_text(
            f"# a comment\nparam=emb\nshard_id={n}\ncount={len(keys)}\n"
            f"row_names=Param,Moment,LearningRate\nrow_dims={width},{width},1\n"
        )
    return "paddle", {}


def ms_tensor(array, payload=None):
    dims = b"".join(field(1, size) for size in array.shape)
    kind = array.dtype.name if payload is None else array.dtype.name.title()
    return (
        dims + field(2, kind.encode()) + field(3, array.tobytes() if payload is None else payload)
    )


def ms_dense(tag, array, pieces=1):
    parts = np.array_split(np.frombuffer(array.tobytes(), np.uint8), pieces)
    tensors = (field(2, ms_tensor(array, part.tobytes())) for part in parts)
    return b"".join(field(1, field(1, tag.encode()) + tensor) for tensor in tensors)


def ms_map(tag, ids, rows, status=None):
    status = np.ones(len(ids), np.int32) if status is None else np.int32(status)
    members = b"".join(field(1, ms_tensor(array)) for array in (ids, rows, status))
    return field(1, field(1, tag.encode()) + field(3, members))


def with_crc(data):
    return data + b"crc_num" + zlib.crc32(data).to_bytes(10, "big")


def mindspore_dense(folder, ids, rows, shards=1):
    data = ms_dense("moment1.emb.embedding_table", rows + 1) + ms_dense("fc.weight", rows)
    (folder / "net.ckpt").write_bytes(data + ms_dense("emb.embedding_table", rows, shards))
    return "mindspore", {}


def mindspore_map(folder, ids, rows, shards=1):
    data = b"".join(ms_map("emb", *shard) for shard in split(ids, rows, shards))
    (folder / "net.ckpt").write_bytes(with_crc(data) if shards % 2 else data)
    return "mindspore", {}


def npy_direct(folder, ids, rows, shards=1):
    np.save(folder / "emb.npy", np.asfortranarray(rows) if shards % 2 else rows.astype(">f8"))
    return "npy", {}


def npy_hashed(folder, ids, rows, shards=1):
    np.save(folder / "emb.npy", rows)
    np.save(folder / "emb_ids.npy", ids.view(np.uint64))
    return "npy", {}


def npz(folder, ids, rows, shards=1):
    save = np.savez if shards % 2 else np.savez_compressed
    save(folder / "emb.npz", keys=ids, values=rows)
    return "npy", {}


def safetensors_file(folder, ids, rows, shards=1):
    safetensors.numpy.save_file({"emb.weight": rows, "emb.ids": ids}, folder / "t.safetensors")
    return "safetensors", {}


def torch_file(folder, ids, rows, shards=1):
    tensors = {"emb.weight": torch.tensor(rows), "emb.ids": torch.tensor(ids)}
    torch.save(tensors, folder / "t.pt", _use_new_zipfile_serialization=bool(shards % 2))
    return "pytorch", {}


def dynamicemb(folder, ids, rows, shards=1, **metadata):
    folder = folder / "model.sparse_arch.embedding_bag_collection"
    folder.mkdir()
    for rank, (keys, values) in enumerate(split(ids, rows, shards)):
        items = {"keys": keys, "values": values, "scores": keys % 7, "opt_values": values}
        for item, array in items.items():
            array.tofile(folder / f"emb_emb_{item}.rank_{rank}.world_size_{shards}")
    described = {"embedding_dtype": rows.dtype.name, "embedding_dim": rows.shape[1]}
    (folder / "emb_opt_args.json").write_text(json.dumps(described | metadata))
    return "dynamicemb", {}


def dynamicemb_gathered(folder, ids, rows, shards=1):
    folder = folder / "model.embeddings"
    folder.mkdir()
    ids.tofile(folder / "emb_keys")
    rows.tofile(folder / "emb_values")
    return "dynamicemb", {"dim": rows.shape[1]}


def parquet_lists(folder, ids, rows, shards=1):
    kind = pa.list_(pa.float32(), rows.shape[1] if shards % 2 else -1)
    for n, (keys, values) in enumerate(split(ids, rows, shards)):
        table = pa.table({"vector": pa.array(values.tolist(), kind), "item_id": keys})
        pq.write_table(table, folder / f"part-{n:05}-c000.snappy.parquet", row_group_size=7)
    return "parquet", {}


def parquet_wide(folder, ids, rows, shards=1):
    columns = dict(sorted((f"v{n}", column) for n, column in enumerate(rows.T)))
    pq.write_table(pa.table({"key": ids, **columns}), folder / "emb.parquet")
    return "parquet", {}


DIRECT = (mindspore_dense, npy_direct)
SHARDED = (tfra_files, tfra_tf1, tfra_tf2, deeprec, paddle, paddle_old)
WRITERS = (
    *DIRECT,
    *SHARDED,
    hugectr_model,
    hugectr_collection,
    sok,
    mindspore_map,
    npy_hashed,
    npz,
    safetensors_file,
    torch_file,
    dynamicemb,
    dynamicemb_gathered,
    parquet_lists,
    parquet_wide,
)
