"""The `--option KEY=VALUE` settings, which say what a format does not record about itself."""

import math
from collections.abc import Collection, Mapping

from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import suggestion

TABLES = "tables"  # every format takes it: the tables to read, in order


class FormatOptions:
    """Typed access to the options given for one format.

    A key that the format does not take is an error. An option that was not given reads as None.
    """

    def __init__(self, given: Mapping[str, object], keys: Collection[str], kind: str) -> None:
        self._given = {key: str(value).strip() for key, value in given.items()}
        known = [*keys, TABLES]
        for key in given:
            if key not in known:
                hint = suggestion(key, known)
                raise InputError(f"the {kind} format has no option {key!r}; {hint}")

    def text(self, key: str) -> str | None:
        return self._given.get(key)

    def names(self, key: str) -> list[str]:
        """Return a comma-separated option as a list, which is empty if it was not given."""
        return [name.strip() for name in self._given.get(key, "").split(",") if name.strip()]

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.text(key)
        if value is not None and value not in choices:
            raise InputError(f"--option {key} must be one of {', '.join(choices)}, not {value!r}")
        return value

    def integer(self, key: str, low: int, high: int) -> int | None:
        """Return an option that must be a whole number from `low` to `high`, inclusive."""
        value = self.text(key)
        if value is None:
            return None
        if not (value.isdecimal() and len(value) < 20 and low <= int(value) <= high):
            raise InputError(
                f"--option {key} must be a whole number from {low} to {high:,}, not {value!r}"
            )
        return int(value)

    def number(self, key: str) -> float | None:
        value = self.text(key)
        if value is None:
            return None
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"--option {key} must be a number, not {value!r}")
        return number
