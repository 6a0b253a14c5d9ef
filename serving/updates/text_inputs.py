"""The check that a checkpoint's strings have the ids that a version gives them.

A spec's vocabularies and hashes are not in the checkpoint. If they changed, its rows would be
served for the wrong tokens. A vocabulary in the graph is part of its fingerprint instead.
"""

import logging
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import InputError
from serving.convert.named.strings import spec_inputs
from serving.convert.recipe import next_location
from serving.convert.spec import InputSettings, Spec
from serving.repository.encodings import Encoding
from serving.updates.compatibility import refusal
from serving.updates.records import Checkpoint, Served

log = logging.getLogger(__name__)


def require_same_encodings(served: Served, checkpoint: Checkpoint) -> None:
    """Read the vocabularies again, and refuse any change to them or, with --spec, to the hashes."""
    assert served.recipe is not None
    assert served.info.named is not None
    encodings, given = served.info.named.encodings, checkpoint.spec or Spec()
    inputs = {name: each for name, each in given.inputs.items() if each.vocabulary or each.hash}
    for name in served.recipe.vocabularies:
        if name not in inputs:
            path = _next_vocabulary(served, checkpoint.path, name)
            inputs[name] = InputSettings(str(path), _given_oov(encodings[name]))
    for name, new in spec_inputs(replace(given, inputs=inputs), checkpoint.path.parent).items():
        if (old := encodings.get(name)) is None:
            what = f"whether {name} takes strings"
        elif (new.hash, new.buckets) != (old.hash, old.buckets):
            what = f"the hash or the buckets of {name} (served: {old})"
        elif new.oov != _given_oov(old):
            what = f"the oov of {name} (served: {old})"
        elif (
            new.vocabulary
            and old.vocabulary
            and new.vocabulary.built.digest != old.vocabulary.digest
        ):
            what = (
                f"the vocabulary of {name}, as {inputs[name].vocabulary} has other tokens or ids "
                f"({new.vocabulary.built.tokens:,} tokens; served: {old.vocabulary.tokens:,})"
            )
        else:
            continue
        raise refusal(served, checkpoint.path, what)


def _given_oov(encoding: Encoding) -> int | None:
    """Return the `oov` that a spec gave."""
    return None if encoding.vocabulary is None or encoding.oov_is_unknown else encoding.oov


def _next_vocabulary(served: Served, checkpoint: Path, name: str) -> Path:
    assert served.recipe is not None
    path = Path(next_location(served.recipe.vocabularies[name], checkpoint).path)
    if not path.is_file():
        raise InputError(
            f"the vocabulary of {name} is neither beside {checkpoint} nor still at {path}, so a "
            f"change to it could not be seen. Give a --spec with [inputs.{name}]"
        )
    log.info("The vocabulary of %s is read from %s; --spec can say otherwise.", name, path)
    return path
