"""Re-identification data names each file after its person and its camera."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, SettingError, some
from datamodules.seeds import derive
from datamodules.sources.cells import all_match
from datamodules.sources.request import Request
from datamodules.sources.samples import Note, Samples, from_names, passed_over

PERSON_AND_CAMERA = r"(?i)(?:^|/)(?P<person>-?\d+)_c(?P<camera>\d{1,9})[^/]*$"  # 0002_c1s1_000451_03.jpg
_IN_NAMES = (
    PERSON_AND_CAMERA,
    r"(?:^|/)(?P<person>\d+)_\d{3}_(?P<camera>\d\d)_\d{4}[^/]*$",  # 0002_000_01_0303morning_0015_0.jpg
    r"(?i)(?P<person>)(?:^|[/_-])cam(?:era)?[_-]?(?P<camera>\d{1,9})(?:[/_.-][^/]*)$",  # cam3/a.jpg, a_cam3.jpg
)
_PERHAPS = r"(?is)(.*[/_-])?(c\d{1,3}(s\d+)?|cam(era)?[_-]?([a-z]|\d+))[/_.-].*"


def camera_number(name: str) -> int:
    """A camera's name as a number that is the same in every list."""
    if re.fullmatch(r"\d{1,9}(\.0+)?", name):
        return int(float(name))
    return derive(name) >> 1 if name else -1


def check_camera_pattern(pattern: object) -> None:
    try:
        fits = pattern is None or (isinstance(pattern, str) and "camera" in re.compile(pattern).groupindex)
    except re.error as error:
        raise SettingError(f"camera_pattern={pattern!r} is not a regular expression: {error}.") from None
    if not fits:
        raise SettingError(
            f"camera_pattern={pattern!r} must be a text with a group called camera, as in r'_view(?P<camera>\\d+)'."
        )


def _by_pattern(samples: Samples, request: Request, pattern: str) -> Samples:
    """A table with no match at all may be one for prediction, so the task refuses it only where it is scored."""
    search, keys = re.compile(pattern).search, [samples.key(row) for row in range(len(samples))]
    found = [match.groupdict("") if (match := search(key)) else {} for key in keys]
    lacking = [row for row, parts in enumerate(found) if not parts.get("camera")]
    if len(lacking) == len(keys):
        return replace(samples, columns={name: c for name, c in samples.columns.items() if name != "camera"})
    if odd := [keys[row] for row in lacking if not request.excludes(samples.store(row), keys[row])]:
        raise DataError(
            f"camera_pattern={pattern!r} finds no camera in {some(odd)} of {samples.stores[0].root}. "
            "Correct the pattern, or name those files in `exclude`."
        )
    if "person" in re.compile(pattern).groupindex and request.target != "none":
        people = from_names(samples.stores[0], keys, [parts.get("person", "") for parts in found])
        used = [-1 if not name else at - ("" in people.names) for at, name in enumerate(people.names)]
        people = people.relabelled([name for name in people.names if name], used)
        samples = replace(samples.unlabelled(), labels=people.labels, names=people.names)
    cameras = [camera_number(parts.get("camera", "")) for parts in found]
    return samples.with_columns(camera=cameras).noting(Note("read", f"cameras by camera_pattern={pattern!r}"))


def with_cameras(samples: Samples, request: Request) -> Samples:
    """Take cameras from the files' names if all have one, and people too if nothing else gives labels."""
    if request.camera_pattern is not None:
        return _by_pattern(samples, request, request.camera_pattern)
    if "camera" in samples.columns or "camera" in request.columns or not len(samples):
        return samples
    keys = samples.keys.combine_chunks()
    for pattern in _IN_NAMES:
        if not pc.match_substring_regex(keys[:1000], pattern).true_count:
            continue
        found = pc.extract_regex(keys, pattern)
        if found.null_count > len(keys) / 2:
            continue
        if found.null_count:
            odd = samples.path(np.asarray(found.is_null()).argmax().item())
            fix = "Rename it, name it in `exclude`, or pass columns={'camera': None}."
            return samples.noting(
                passed_over(f"The cameras in the files' names are not used, as {odd} has none. {fix}")
            )
        person, camera = (found.field(name).cast("large_string") for name in ("person", "camera"))
        if samples.written is None and not samples.has_target.any() and person[0].as_py() and request.target != "none":
            people = person.dictionary_encode()
            labels, names = people.indices.to_numpy(), people.dictionary.to_pylist()
            samples = replace(samples, labels=labels, names=names, naming="sorted")
        note = Note("read", "cameras from the files' names; columns={'camera': None} ignores them")
        return samples.with_columns(camera=camera.cast("int64").to_numpy()).noting(note)
    if all_match(keys, _PERHAPS):
        text = f"The names in {samples.stores[0].root}, such as {samples.key(0)}, may give cameras, and are not used."
        fix = "Set `camera_pattern`, pass a table with a `camera` column, or pass columns={'camera': None}."
        return samples.noting(passed_over(f"{text} {fix}"))
    return samples
