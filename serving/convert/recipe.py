"""Recording a conversion's recipe, and finding the next checkpoint's tables by it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from serving.convert.spec import Spec, TableLocation
from serving.convert.spec_tables import locate
from serving.convert.weights import DenseWeights
from serving.repository.recipe import Fingerprint, Origin


def digest(*parts: object) -> str:
    """Return the digest of some plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def array_digest(array: Array) -> str:
    if array.dtype.kind == "O":
        return digest(array.shape, array.tolist())
    values = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest(array.dtype.name, array.shape, values.hexdigest())


def dlrm_fingerprint(weights: DenseWeights) -> Fingerprint:
    arrays = [array for layer in weights.bottom for array in (layer.weight, layer.bias)]
    arrays += [a for cross in weights.cross for a in (cross.down, cross.up.weight, cross.up.bias)]
    arrays += [array for layer in weights.top for array in (layer.weight, layer.bias)]
    return layers_fingerprint(arrays)


def layers_fingerprint(arrays: Iterable[Array]) -> Fingerprint:
    """Return the fingerprint of a DLRM's weights, given in the order that its graph uses them."""
    shapes, values = zip(*((array.shape, array_digest(array)) for array in arrays), strict=True)
    return Fingerprint(weights=digest(values), layers=digest(shapes))


def table_origins(
    sources: Mapping[str, TableLocation], spec: Spec, base: Path, checkpoint: Path
) -> dict[str, Origin]:
    """Record where some of a spec's tables are. `base` is the folder that `locate` also tries."""
    origins = {}
    for name, item in sources.items():
        path = _absolute(locate(item, base, spec))
        beside, inside = (
            str(path.relative_to(folder)) if path.is_relative_to(folder) else None
            for folder in (_absolute(checkpoint).parent, _absolute(checkpoint))
        )
        origins[name] = Origin(str(path), beside, inside, item.kind, item.options)
    return origins


def vocabulary_origins(spec: Spec, checkpoint: Path) -> dict[str, Origin]:
    """Record where a spec's vocabularies are.

    They are only ever compared, so a namesake beside the next checkpoint always counts as one.
    """
    origins, folder = {}, _absolute(checkpoint).parent
    for name, given in spec.inputs.items():
        if given.vocabulary is not None:
            path = _absolute(locate(TableLocation(given.vocabulary), checkpoint.parent, spec))
            beside = path.relative_to(folder) if path.is_relative_to(folder) else path.name
            origins[name] = Origin(str(path), str(beside))
    return origins


def next_location(origin: Origin, checkpoint: Path) -> TableLocation:
    """Find a file for another checkpoint: as it lay to the first one, or else where it was."""
    path = expected_path(origin, checkpoint)
    is_there = path.exists() or Path(f"{path}.index").exists()
    return TableLocation(str(path) if is_there else origin.path, origin.kind, origin.options)


def expected_path(origin: Origin, checkpoint: Path) -> Path:
    """Return where a file is if it lies to this checkpoint as it did to the first one."""
    if origin.inside is not None:
        return _absolute(checkpoint) / origin.inside
    if origin.beside is not None:
        return _absolute(checkpoint).parent / origin.beside
    return Path(origin.path)


def _absolute(path: Path) -> Path:
    """Make a path absolute, but keep its links: one such as `latest` may be repointed."""
    return Path(os.path.normpath(path.absolute()))
