"""Matrix products in true float32, whatever the program has chosen for its model."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_turn = threading.RLock()
"""The settings belong to the process, so a second thread would save those of the first."""


def product(left: Tensor, right: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Each row of `left` times each of `right`. Giving `out` keeps it in float32 under autocast."""
    size = len(left) * len(right)
    out = left.new_empty(size) if buffer is None else buffer[:size]
    with true_float32():
        return torch.mm(left, right.T, out=out.view(len(left), len(right)))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Turns off TF32 and bfloat16 factors, which keep 10 bits or fewer and so change who is nearest."""
    # Since 2.9, each back end has a setting beside the general one, and PyTorch refuses to read them if they disagree.
    found: Any = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    with _turn:
        chosen = [(each, each.fp32_precision) for each in found if hasattr(torch.backends, "fp32_precision")]
        for backend, _ in chosen:
            backend.fp32_precision = "ieee"
        general = torch.get_float32_matmul_precision()
        try:
            torch.set_float32_matmul_precision("highest")
            yield
        finally:
            torch.set_float32_matmul_precision(general)
            for backend, precision in chosen:
                backend.fp32_precision = "none"  # one that was inherited goes on following its parent
                if backend.fp32_precision != precision:
                    backend.fp32_precision = precision
