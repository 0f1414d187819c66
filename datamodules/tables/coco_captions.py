"""COCO's caption files, as a row for each image."""

from dataclasses import replace
from typing import Any

from datamodules.errors import DataError
from datamodules.tables.documents import from_records
from datamodules.tables.table import Dialect, Table


def read_coco_captions(document: Any, where: str) -> Table:
    try:
        captions: dict[Any, list[Any]] = {image["id"]: [] for image in document["images"]}
        for at, annotation in enumerate(document["annotations"], 1):
            if annotation["image_id"] not in captions:
                raise DataError(
                    f"{where}, annotation {at}: image_id={annotation['image_id']!r} is not listed. Correct it."
                )
            captions[annotation["image_id"]].append(annotation["caption"])
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{where} is not in COCO's form ({error!r}). Give `images` an id and a file_name, and `annotations` an "
            "image_id and a caption."
        ) from None
    if len(captions) < len(document["images"]):
        raise DataError(f"{where} gives several of its `images` the same id. Give each its own.")
    records = (image | {"caption": captions[image["id"]]} for image in document["images"])
    return replace(from_records(enumerate(records, 1), where), dialect=Dialect("coco_captions"))
