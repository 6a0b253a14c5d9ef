"""How many of a log's ids a model has no row for. Such ids still get scores, but poor ones."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from embedding_backend.base.arrays import Array
from embedding_backend.formats.source import short_list

log = logging.getLogger(__name__)

HIGH_SHARE = 0.5
# A feature with a long tail, such as a user's id, is often more than half unknown in a sound log.
HIGH_FEATURE_SHARE = 0.9


@dataclass
class UnknownIds:
    """Running counts, by feature, of the ids that were looked up and of the unknown among them."""

    looked_up: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)
    # By input, the strings that met a vocabulary, and those that it lacks. With `oov`, their id is
    # a known one.
    tokens: Counter[str] = field(default_factory=Counter)
    oov: Counter[str] = field(default_factory=Counter)

    def add(self, features: Sequence[str], counts: Array) -> None:
        """Add each feature's numbers of known and of unknown ids, [F, 2]."""
        for feature, (known, unknown) in zip(features, counts.tolist(), strict=True):
            self.looked_up[feature] += known + unknown
            self.unknown[feature] += unknown

    def __str__(self) -> str:
        unknown, total = self.unknown.total(), self.looked_up.total()
        text = f"{unknown:,} of {total:,} ids are unknown ({unknown / max(1, total):.1%})"
        if tokens := self.tokens.total():
            oov = self.oov.total()
            share = f"{oov / tokens:.1%}"
            text += f", and {oov:,} of {tokens:,} strings are out of vocabulary ({share})"
        return text

    def warn_if_high(self, model: object) -> None:
        """Warn if most of the ids are unknown to `model`, or nearly all of some feature's."""
        if inputs := _nearly_all(self.oov, self.tokens):
            log.warning(
                "warning: nearly all the strings of %s are out of the vocabulary of %s. Check that "
                "they are spelt as in training, in case and spaces too.",
                short_list(inputs, 10),
                model,
            )
        features = _nearly_all(self.unknown, self.looked_up)
        if self.unknown.total() > HIGH_SHARE * self.looked_up.total():
            which = "most of the log's ids"
        elif features:
            which = f"nearly all the ids of {short_list(features, 10)}"
        else:
            return
        log.warning(
            "warning: %s are unknown to %s, and read default vectors. Check --ids, and that the "
            "log's ids are hashed or numbered as they were in training.",
            which,
            model,
        )


def _nearly_all(missed: Counter[str], totals: Counter[str]) -> list[str]:
    """List the names that missed nearly always, each with its share."""
    return [
        f"{name} ({missed[name] / total:.0%})"
        for name, total in totals.items()
        if total and missed[name] >= HIGH_FEATURE_SHARE * total
    ]
