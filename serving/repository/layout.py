"""Finding models and versions in a repository, and what a manifest says of the dense part."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.base.validation import parse_record
from embedding_backend.store.manifest import MANIFEST, Manifest, read_manifest
from embedding_backend.store.schema import Schema
from serving.protocol.packed import SCORE, packed_signature
from serving.protocol.signature import Signature
from serving.repository.encodings import VOCABULARIES
from serving.repository.named_info import NamedInfo

CONFIG = "config.pbtxt"
DENSE_GRAPH = "dense.onnx"
SHARED_GRAPH = "dense_shared.onnx"
BACKEND_FILE = "model.py"
PIN = "pinned"  # in a model's folder: the number of the version to serve instead of the newest
FACEBOOK_DLRM = "facebookresearch/dlrm"  # in the description of a version converted from one
# Vocabularies up to this size in all are checksummed at every load, in a tenth of a second.
PROMPT_VOCABULARY_BYTES = 32 << 20

Transform = Literal["none", "log1p", "log3p"]  # what the dense part applies to `dense` first


@dataclass(frozen=True)
class ModelInfo:
    """The manifest's `model` section: what a version has besides its tables."""

    dense_features: int = 0
    transform: Transform = "none"
    output: Literal["score", "embeddings"] = "embeddings"  # the latter if there is no dense part
    description: str = ""
    dense_dtype: Literal["fp32", "int8"] = "fp32"
    shared_features: Annotated[tuple[str, ...], Meta(description="a list of names")] = ()
    shared_dense: bool = False
    named: NamedInfo | None = None  # With this, the fields of a packed model do not apply.

    @property
    def format_version(self) -> int:
        """The oldest format of model folder that can hold this model."""
        return 1 if self.named is None else 2

    def as_section(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @property
    def has_dense_part(self) -> bool:
        return self.output == SCORE

    @property
    def shares(self) -> bool:
        """Whether a request may give some inputs once, for all its rows."""
        return bool(self.shared_features) or self.shared_dense


def model_info(folder: Path, manifest: Manifest) -> ModelInfo:
    """Parse a manifest's `model` section. An error names the manifest in `folder`."""
    try:
        return parse_record(ModelInfo, manifest.model, "its model section")
    except InputError as error:
        raise FormatError(f"{folder / MANIFEST} is damaged: {error}") from error


def version_signature(info: ModelInfo, schema: Schema) -> Signature:
    """Derive a version's signature from its manifest."""
    if info.named is not None:
        return info.named.signature.on_wire()
    return packed_signature(
        dense_features=info.dense_features,
        features=len(schema.features),
        shared_features=len(info.shared_features),
        shared_dense=info.shared_dense,
        output=info.output,
        output_width=1 if info.has_dense_part else schema.width,
    )


def check_graphs(folder: Path, *, tables: bool = True) -> Manifest:
    """Read a version's manifest, and compare its graphs with their checksums.

    Graphs are small enough for that at every load, and tables are not. Nor are large vocabularies,
    whose lookups check what they read.
    """
    manifest = read_manifest(folder, tables=tables)
    vocabularies = [name for name in manifest.files if name.startswith(VOCABULARIES)]
    if sum(manifest.files[name].bytes for name in vocabularies) > PROMPT_VOCABULARY_BYTES:
        vocabularies = []
    for name, entry in manifest.files.items():
        if name.endswith(".onnx") or name in vocabularies:
            with (folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != entry.sha256:
                    raise FormatError(
                        f"{folder / name} has changed since conversion; copy or convert it again"
                    )
    return manifest


def check_complete(folder: Path, *, tables: bool = True) -> Manifest:
    """Refuse a version of ours that is incomplete, at less cost than a load."""
    manifest = check_graphs(folder, tables=tables)
    if not (folder / BACKEND_FILE).is_file():
        raise FormatError(f"{folder / BACKEND_FILE} is missing")
    return manifest


def versions(model: Path) -> list[Path]:
    """List a model's version folders, oldest first."""
    entries = model.iterdir() if model.is_dir() else ()
    numbered = [e for e in entries if e.name.isascii() and e.name.isdigit() and e.is_dir()]
    return sorted(numbered, key=lambda folder: int(folder.name))


def pinned_version(model: Path) -> Path | None:
    """Return the version that `ctrserve rollback` pinned, if any."""
    try:
        text = (model / PIN).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    for version in versions(model):
        if version.name == text:
            return version
    raise FormatError(
        f"{model / PIN} names version {text[:20]!r}, which is not there; "
        "`ctrserve rollback` sets another with --to, or removes the pin with --release"
    )


def find_version(path: Path) -> Path:
    """Return `path` if it is a version; otherwise the model's pinned version, or its newest."""
    if (path / MANIFEST).exists():
        return path
    if found := versions(path):
        return pinned_version(path) or found[-1]
    if not path.is_dir():
        cause = "that is a file, not a model" if path.exists() else "there is no such folder"
        raise InputError(f"{path}: {cause}")
    if inside := models(path):
        raise InputError(f"{path} is a repository; name one of its models, such as {inside[0]}")
    raise FormatError(f"{path} is not a model (REPO/NAME): it has no version and no {MANIFEST}")


def models(repository: Path) -> list[Path]:
    """List the model folders in a repository, but not hidden ones, which are work in progress."""
    entries = sorted(repository.iterdir())
    return [entry for entry in entries if not entry.name.startswith(".") and versions(entry)]
