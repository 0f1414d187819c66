"""The loops in `c/`, or None. Each use has a library call beside it that gives the same pixels more slowly."""

import importlib
from typing import Any

native: Any = None
_why_not = "they were not built; install a wheel, or install again with GCC or Clang and Python's headers"
try:
    native = importlib.import_module("datamodules.native")
    native.hue  # noqa: B018  (the newest loop)
except AttributeError:
    native, _why_not = None, "they were built from an earlier checkout; run `pip install -e .` again"
except ModuleNotFoundError:
    pass
except ImportError as error:  # such as a processor without AVX2
    _why_not = str(error)


def describe() -> str:
    if native is not None:
        return f"our C decoder and loops, with {native.VECTORS}"
    return f"libjpeg-turbo and library calls, which are slower than our C loops: {_why_not}"
