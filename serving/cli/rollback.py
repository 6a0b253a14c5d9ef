"""`ctrserve rollback`: pin an earlier version of a model, or remove the pin."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.base.files import atomic_write, sync
from serving.cli.console import err, out


def rollback(
    model: Annotated[Path, typer.Argument(metavar="REPO/NAME", help="The model.")],
    to: Annotated[
        int | None,
        typer.Option(metavar="VERSION", help="[default: the one before the current version]"),
    ] = None,
    release: Annotated[
        bool, typer.Option("--release", help="Remove the pin, and follow the newest version again.")
    ] = False,
) -> None:
    """Pin an earlier version. Running servers switch to it, and stay on it until --release."""
    from serving.repository.layout import PIN, check_complete, find_version, versions
    from serving.updates.paths import numbered

    if not (found := versions(model)):
        find_version(model)  # This raises unless the path is a version.
        raise InputError(
            f"{model} is a version; name its model, {numbered(model).absolute().parent}"
        )
    if release and to is not None:
        raise InputError("give --to or --release, not both")
    before = None
    with contextlib.suppress(FormatError):  # The pin may name a version that is not there.
        before = find_version(model)
    if release:
        was_pinned = (model / PIN).exists()
        (model / PIN).unlink(missing_ok=True)
        sync(model)
        state = "is no longer pinned" if was_pinned else "was not pinned"
        out.print(f"{model} {state}. Its newest version is {found[-1].name}.")
        _warn_of_updates(before, found[-1])
        return
    if to is None:
        current = find_version(model)
        if current == found[0]:
            raise InputError(f"{model} has no version before {current.name}")
        target = found[found.index(current) - 1]
    else:
        target = model / str(to)
        if target not in found:
            numbers = ", ".join(version.name for version in found)
            raise InputError(f"{model} has no version {to}; it has {numbers}")
    check_complete(target)
    with atomic_write(model / PIN) as temporary:
        temporary.write_text(f"{target.name}\n")
    out.print(f"Pinned {model} to version {target.name}.")
    out.print("No newer version is served until you run this command with --release.")
    _warn_of_updates(before, target)


def _warn_of_updates(old: Path | None, new: Path) -> None:
    from serving.updates.left_behind import left_behind

    if old is not None and old != new and (warning := left_behind(old, new)):
        err.print(f"warning: {warning}")
