"""Pascal VOC's XML file for one image, and CVAT's for many."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from datamodules.errors import DataError
from datamodules.storage.stores import Store
from datamodules.tables.annotations.columns import as_record, rotated
from datamodules.tables.documents import from_records
from datamodules.tables.table import Table
from datamodules.tables.text import read_utf8


class _WithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, *_: Any) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, which could define entities")


def parse_xml(data: bytes, where: str) -> ElementTree.Element:
    """`data` is UTF-8, whatever it declares."""
    try:
        return ElementTree.fromstring(data.lstrip(), ElementTree.XMLParser(target=_WithoutEntities(), encoding="utf-8"))
    except ElementTree.ParseError as error:
        raise DataError(f"{where} is not plain XML ({error}). Correct it.") from None


def read_xml(store: Store, key: str) -> bytes:
    """Only a file that is not Unicode is taken at its word, as editors leave the declaration as it was."""
    try:
        return read_utf8(store, key)
    except DataError:
        if not (declared := re.search(rb"""encoding=["']([\w-]+)""", read_utf8(store, key, "latin1")[:100])):
            raise
        return read_utf8(store, key, declared[1].decode())


def read_voc(store: Store, key: str) -> dict[str, Any]:
    """An object's parts are no objects, and `filename` is often stale."""
    top = parse_xml(read_xml(store, key), store.locate(key))
    if top.tag.lower() != "annotation":
        raise DataError(f"{store.locate(key)} holds <{top.tag}>, and not VOC's <annotation>. Correct it.")

    def objects() -> Iterator[dict[str, Any]]:
        for number, one in enumerate(top.iterfind("object"), 1):
            box = [one.findtext(f"bndbox/{corner}", "").strip() for corner in ("xmin", "ymin", "xmax", "ymax")]
            if not all(box) or not (name := one.findtext("name", "").strip()):
                raise DataError(
                    f"{store.locate(key)}: object {number} needs a <name>, and a <bndbox> with <xmin>, <ymin>, <xmax> "
                    "and <ymax>. Correct it."
                )
            difficult = one.findtext("difficult", "").strip()
            yield {"label": name, "box": box, "difficult": difficult.replace("Unspecified", "")}

    return as_record(objects(), width=top.findtext("size/width"), height=top.findtext("size/height"))


def read_cvat(data: bytes, where: str, *, shapes: bool) -> Table:
    top = parse_xml(data, where)
    if top.find("track") is not None:
        raise DataError(f"{where} has tracks through a video. Export it as 'CVAT for images' or as COCO.")

    images = top.findall("image")
    clash = len({image.get("name") for image in images}) < len(images)  # a project has a folder for each subset

    def record(image: ElementTree.Element) -> dict[str, Any]:
        sizes = {side: image.get(side) for side in ("width", "height")}
        objects = (_cvat_object(one) for one in image if one.tag not in ("tag", "points", "polyline", "skeleton"))
        try:
            path = posixpath.join(image.get("subset", "") * clash, image.attrib["name"])
            return as_record(objects, path=path, image_id=int(image.get("id", "")), **sizes)
        except (KeyError, ValueError) as error:
            raise DataError(
                f"{where}, image {image.get('name')}: {error!r}. Correct it, or export it as COCO."
            ) from None

    names = list(dict.fromkeys((name.text or "").strip() for name in top.iterfind("meta//labels/label/name")))
    table = from_records(enumerate(map(record, images), 1), where)
    return replace(table, classes={"label": names} if names else {})


def _cvat_object(one: ElementTree.Element) -> dict[str, Any]:
    label, degrees = one.attrib["label"], float(one.get("rotation", 0))
    if one.tag == "polygon":
        return {"label": label, "polygons": [list(map(float, re.split("[,;]", one.attrib["points"])))]}
    if one.tag != "box":
        raise ValueError(f"only polygons and boxes are read, and not this <{one.tag}>")
    box = [float(one.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr")]
    return {"label": label, "polygons": [rotated(box, degrees)]} if degrees else {"label": label, "box": box}
