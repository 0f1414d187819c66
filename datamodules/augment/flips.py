"""Which classes a left-right flip changes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.errors import SettingError, some

_SIDE = re.compile(r"(?<![A-Za-z])(?i:left|right)(?=wards?|[^a-z]|$)|(?<=[a-z])(?:Left|Right)(?=wards?|[^a-z]|$)")
_HINT = re.compile(r"left|right|(?<![a-z])[lr](?=[\W_])|(?<=[\W_])[lr]$")
"""As in "turnleft" and "l_eye". It means a side only where the other side is a class too."""
_OTHER = {"left": "right", "right": "left", "l": "r", "r": "l"}


def _opposites(classes: Sequence[str]) -> dict[str, str | None]:
    """For each class that names a side, the class of the other side, if there is one."""
    hinted = [name for name in classes if _HINT.search(name.lower())]
    spelt = {name.lower(): name for name in hinted}
    found = {name: spelt.get(_HINT.sub(lambda side: _OTHER[side[0]], name.lower())) for name in hinted}
    return {name: other for name, other in found.items() if other or _SIDE.search(name)}


@dataclass(frozen=True)
class Flips:
    """`never` is the user's `no_flip`, and `pairs` their `flip_labels`."""

    never: Sequence[str] = ()
    pairs: bool | Mapping[str, str] = False

    @staticmethod
    def of(no_flip: Any, flip_labels: Any) -> "Flips":
        if not isinstance(flip_labels, bool | Mapping):
            raise SettingError(f"flip_labels={flip_labels!r} must be True, False or a mapping between classes.")
        return Flips([no_flip] if isinstance(no_flip, str) else list(map(str, no_flip)), flip_labels)

    def by_class(self, classes: Sequence[str]) -> dict[str, str | None]:
        """For each class that a flip would change, what it becomes, or None if it is not to be flipped."""
        given = {str(a): str(b) for a, b in self.pairs.items()} if isinstance(self.pairs, Mapping) else {}
        for setting, names in (("no_flip", self.never), ("flip_labels", [*given, *given.values()])):
            if unknown := [name for name in names if name not in classes]:
                raise SettingError(f"{setting} names {some(unknown)}. The classes are {some(classes)}.")
        pairs = {b: a for a, b in given.items()} | given
        if odd := [name for name, other in pairs.items() if pairs[other] != name]:
            raise SettingError(
                f"flip_labels puts {some(odd)} in a pair with a class that is in another. Give each one."
            )
        found = _opposites(classes) if self.pairs is True else dict.fromkeys(_opposites(classes))
        if self.pairs is True and classes and not any(found.values()):
            raise SettingError(
                f"flip_labels=True, but no two of the classes {some(classes)} differ by 'left' and 'right'. Give the "
                "pairs as a mapping from one class to the other."
            )
        return {name: to for name, to in (found | pairs | dict.fromkeys(self.never)).items() if to != name}
