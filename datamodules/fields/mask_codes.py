"""Which class each value or colour of a mask stands for."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.decoding.masks import spell
from datamodules.errors import DataError, SettingError, some
from datamodules.samples.table import COLOUR, Codes, pack

UNKNOWN = -(2**15)
MOST_CLASSES = 2**15 - 1
_HEX = r"#[0-9a-fA-F]{6}"


def threshold(brightest: int) -> str:
    """Advice for two classes with soft edges. Red on black is far darker than white."""
    if not 32 <= brightest <= 255:
        return ""
    half = 128 if brightest > 224 else brightest // 2
    return f"For two classes with soft edges, pass mask_values={{value: int(value >= {half}) for value in range(256)}}."


def check_palettes(palettes: Mapping[str, Mapping[int, int]]) -> None:
    """A program that shrinks each file to a palette numbers the colours anew in each."""
    first: dict[int, tuple[str, int]] = {}
    for name, palette in palettes.items():
        for index, colour in palette.items():
            if (seen := first.setdefault(index, (name, colour)))[1] != colour:
                raise DataError(
                    f"The palette index {index} is {spell(seen[1])} in {seen[0]} and {spell(colour)} in {name}. Give "
                    "`mask_values` each class's colour, or if the colours mean nothing, each class's index."
                )


def as_codes(given: Any) -> Codes:
    """The `mask_values` setting: stored values in class order, or a mapping between them and classes."""
    if isinstance(given, Mapping):
        by_name = all(isinstance(key, str) and not re.fullmatch(rf"\d+|{_HEX}", key) for key in given)
        pairs = [pair[::-1] if by_name else pair for pair in given.items()]
    elif isinstance(given, Sequence | np.ndarray) and not isinstance(given, str):
        pairs = [(value, index) for index, value in enumerate(given)]
    else:
        pairs = []
    codes = {_stored(value): int(to) if isinstance(to, numbers.Integral) else to for value, to in pairs}
    kinds = {type(to) for to in codes.values() if to is not None}
    if len(codes) != len(pairs) or kinds not in ({int}, {str}) or len({value >= COLOUR for value in codes}) != 1:
        raise SettingError(
            f"mask_values={given!r} must list each class's value or colour once, as [0, 128, 255] or ['#000000', "
            "'#ff0000'] do, or map each to a class index, a class name or None. Do not mix kinds."
        )
    return codes


def _stored(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(rf"\d+|{_HEX}", value):
        return COLOUR + int(value[1:], 16) if value[0] == "#" else int(value)
    if isinstance(value, numbers.Integral) and int(value) < COLOUR:
        return int(value)
    if np.shape(value) == (3,) and all(part in range(256) for part in value):
        return pack(*map(int, value))
    raise SettingError(f"mask_values has {value!r}. Give whole numbers, (red, green, blue) or '#rrggbb'.")


def names_in(codes: Codes, ignore_index: int) -> list[str]:
    meant = list(dict.fromkeys(to for to in codes.values() if to is not None))
    if indices := [to for to in meant if isinstance(to, int)]:
        return list(map(str, range(max((to for to in indices if to != ignore_index), default=0) + 1)))
    return list(map(str, meant))


def infer(
    masks: Mapping[str, np.ndarray], classes: list[str] | None, ignore_index: int
) -> tuple[Codes | None, list[str]]:
    """The codes, or None where values are class indices, and the classes. `masks` has each file's distinct values."""
    seen = {value: name for name, found in masks.items() if found.dtype != bool for value in found.tolist()}
    if white := next((name for name, found in masks.items() if found.dtype == bool), None):
        seen = {0: white, 255 if max(seen, default=0) == 255 and 1 not in seen else 1: white} | seen
    values = sorted(seen)
    if values[-2:] == [1, 255] and not any(found[-2:].tolist() == [1, 255] for found in masks.values()):
        raise DataError(
            f"{seen[1]} holds 1 and {seen[255]} holds 255, but no mask holds both. If both mark the same class, pass "
            "mask_values={0: 0, 1: 1, 255: 1}. If 255 marks ignored pixels, pass mask_values={0: 0, 1: 1, 255: None}."
        )
    listed = f"mask_values=[{some([spell(value) for value in values], 12)}]"
    if values[-1] >= COLOUR:
        colours = sorted({value if value >= COLOUR else pack(value, value, value) for value in values})
        found = some([spell(value) for value in colours], 12)
        # Nothing shows which colour goes with which of the user's names.
        fix = (
            f"Map each of `classes` to one of {found} in `mask_values`"
            if classes
            else f"List them in class order, as in mask_values=[{found}]"
        )
        raise DataError(f"{seen[values[-1]]} is a colour mask, so each class needs its colour. {fix}.")
    if values[-1] == 255 and set(values) <= {0, 255}:
        if classes is None or len(classes) == 2:
            return {0: 0, 255: 1}, classes or ["background", "foreground"]
        raise DataError(
            f"Masks such as {seen[255]} hold only 0 and 255, but `classes` has {len(classes)} names. Give two, or if "
            f"255 marks ignored pixels, pass mask_values=list(range({len(classes)}))."
        )
    if classes is not None:
        return None, classes
    used = [value for value in values if value != ignore_index] or [0]
    if used[0] < 0 or used[-1] >= min(2 * len(used) + 10, MOST_CLASSES) or (254 in seen and values[-1] == 255):
        raise DataError(
            f"The masks' values do not look like class indices: {seen[used[-1]]} has {used[-1]}, and {len(used)} "
            f"occur. If each is a class, pass {listed}. If they are indices, name all classes in `classes`. "
            + threshold(used[-1])
        )
    return None, list(map(str, range(used[-1] + 1)))


class Lookup:
    """Turns stored values into class indices, and into UNKNOWN where they mean nothing."""

    def __init__(self, codes: Codes | None, classes: Sequence[str], ignore_index: int) -> None:
        if not 0 < len(classes) <= MOST_CLASSES:
            raise SettingError(f"There are {len(classes):,} classes. Name 1 to {MOST_CLASSES:,} in `classes`.")
        if ignore_index == 255 and len(classes) > 256:
            raise SettingError(f"ignore_index=255 is one of the {len(classes)} classes. Set ignore_index=-100.")
        codes = codes or {index: index for index in range(len(classes))}
        own = names_in(codes, ignore_index)
        position: dict[Any, int] = {index: index for index in range(len(classes))}
        if set(own) <= set(classes):
            position |= {name: index for index, name in enumerate(classes)}
        elif len(own) == len(classes) and all(a == b or a not in classes for a, b in zip(own, classes)):
            position |= {name: index for index, name in enumerate(own)}  # the same classes by other names
        position |= {None: ignore_index, ignore_index: ignore_index}
        if any(to not in position for to in codes.values()):
            raise SettingError(
                f"The masks have the {len(own)} classes {some(own)}, which are not the {len(classes)} of `classes` or "
                f"the checkpoint ({some(classes)}). Name them all, or map the stored values with `mask_values`."
            )
        self.colours = max(codes) >= COLOUR
        indices = {value: position[to] for value, to in codes.items()}
        indices.setdefault(ignore_index, ignore_index)
        self._meant, self._ignore_index = indices, ignore_index
        self._values = np.array(sorted(indices))
        self._indices = np.array([indices[value] for value in self._values.tolist()], np.int16)
        self._bytes = self._search(np.arange(256))
        self._white = 1 if self._bytes[255] in (UNKNOWN, ignore_index) else 255

    def stored(self, count: int) -> np.ndarray:
        """The way back: a PNG's value for each of `count` classes and then for ignored pixels, or UNKNOWN.

        Of several it is the first that was given, but white for a foreground with soft edges.
        """
        fitting = range(COLOUR, 2 * COLOUR) if self.colours else range(2**16)
        first = {index: value for value, index in reversed(self._meant.items()) if value in fitting}
        if (white := self._meant.get(255, 0)) not in (0, self._ignore_index):
            first[white] = 255
        return np.array([first.get(index, UNKNOWN) for index in (*range(count), self._ignore_index)], np.int32)

    def _search(self, values: np.ndarray) -> np.ndarray:
        at = self._values.searchsorted(values).clip(max=len(self._values) - 1)
        return np.where(self._values[at] == values, self._indices[at], np.int16(UNKNOWN))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == bool:
            return np.where(values, self._bytes[self._white], self._bytes[0])
        return self._bytes.take(values) if values.dtype == np.uint8 else self._search(values)
