"""Writes api.md from the docstrings."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import datamodules
from datamodules.tasks.base import DataModule
from datamodules.tasks.options import Options

PAGE = Path(__file__).with_name("api.md")
PACKAGES = {"metrics": datamodules.metrics, "search": datamodules.search}


def defaults(item):
    if dataclasses.is_dataclass(item):
        return {field.name: field.default for field in dataclasses.fields(item)}
    return {name: parameter.default for name, parameter in inspect.signature(item).parameters.items()}


def prose(item):
    """A Google-style docstring as Markdown."""
    parts = re.split(r"^(Args|Attributes|Returns|Example):\n", inspect.getdoc(item), flags=re.M)
    yield parts[0].strip()
    for title, body in zip(parts[1::2], (textwrap.dedent(part).strip() for part in parts[2::2])):
        if title == "Example":
            yield f"```py\n{body}\n```"
        elif title == "Returns":
            yield f"Returns: {body}"
        else:
            known, lines = defaults(item) if title == "Args" else {}, []
            for name, text in (entry.split(": ", 1) for entry in re.sub(r"\n +", " ", body).splitlines()):
                plain = isinstance(known.get(name), str | int | float | tuple)
                lines.append(f"- `{name}={known[name]!r}`: {text}" if plain else f"- `{name}`: {text}")
            yield "\n".join(lines)


def members(kind):
    for name, member in vars(kind).items():
        member = getattr(member, "__func__", member)
        if (
            name.startswith("_")
            or not (isinstance(member, property) or inspect.isfunction(member))
            or not member.__doc__
        ):
            continue
        yield f"### `{name}`" if isinstance(member, property) else f"### `{name}({arguments(member)})`"
        yield from prose(member)


def arguments(function):
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))[1:-1]


def sections():
    yield "# API reference\n\nMade from the docstrings by `python docs/make_api.py`. Options are keyword-only."
    yield "## DataModule"
    yield from prose(DataModule)
    yield from prose(Options)
    yield from members(DataModule)
    public = [
        (name, getattr(datamodules, name)) for name in datamodules.__all__ if name not in (*PACKAGES, "DataModule")
    ]
    public += [(f"{at}.{name}", getattr(each, name)) for at, each in PACKAGES.items() for name in each.__all__]
    for name, item in sorted(public, key=lambda entry: not entry[0].endswith("DataModule")):
        yield f"## {name}"
        yield from prose(item)
        if inspect.isclass(item):
            yield from members(item)


def page():
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
