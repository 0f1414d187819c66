"""Finding the boxes of images: in one file for many images, in a file for each, or in a table."""

from dataclasses import replace

from datamodules.samples.label_files import DOCUMENTS, ENDINGS
from datamodules.samples.request import Request

TABLE = "table"
"""The `layout` of boxes that are in no tool's format."""


def for_objects(
    request: Request, *, shapes: bool = False, known_shapes: bool = False, box_format: str | None = None
) -> Request:
    """With `shapes` every object must have an outline. With `known_shapes`, those that it has are kept."""
    return replace(
        request,
        objects=True,
        shapes="all" if shapes else "known" if known_shapes else "",
        box_format=box_format,
        target="multilabel",
        layouts={},
        list_layouts=(*DOCUMENTS, *ENDINGS, TABLE),
    )
