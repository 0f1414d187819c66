"""Which classes a left-right flip changes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from datamodules.errors import SettingError, some

_SIDE = re.compile(r"(?<![A-Za-z])(?i:left|right)(?=wards?|[^a-z]|$)|(?<=[a-z])(?:Left|Right)(?=wards?|[^a-z]|$)")


def _mirrored(name: str) -> str:
    return _SIDE.sub(lambda side: "right" if side[0].lower() == "left" else "left", name).lower()


@dataclass(frozen=True)
class Flips:
    """`never` is the user's `no_flip`, and `pairs` their `flip_labels`."""

    never: Sequence[str]
    pairs: bool | Mapping[str, str]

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
        sided = {name.lower(): name for name in classes if _SIDE.search(name)}
        found = {
            name: sided.get(_mirrored(name)) if self.pairs is True else None for name in classes if _SIDE.search(name)
        }
        if self.pairs is True and classes and not any(found.values()):
            raise SettingError(
                f"flip_labels=True, but no two of the classes {some(classes)} differ by 'left' and 'right'. Give the "
                "pairs as a mapping from one class to the other."
            )
        return {name: to for name, to in (found | pairs | dict.fromkeys(self.never)).items() if to != name}
