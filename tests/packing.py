"""Small shards, as WebDataset, img2dataset and Hugging Face write them."""

import contextlib
import functools
import io
import json
import os
import random
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import kit


@functools.cache
def jpeg(seed):
    Image.fromarray(kit.picture(seed, 16, 16)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def records(shard, count):
    """Each class and score follows from the key, so a test can tell whether a row has its own."""
    keys = [f"{shard:03}{at:03}" for at in range(count)]
    return [{"key": key, "jpg": jpeg(int(key) % 97), "label": label_of(key), "score": score_of(key)} for key in keys]


def label_of(key):
    return int(key) // 1000 % 5 if int(key) % 2 else 0


def score_of(key):
    return int(key) % 10 / 10


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def as_shards(folder):
    """Numbered files in class folders as three tars in the working directory. Several ranks may ask at once."""
    if not (shards := Path("packed", *folder.parts[-2:]).absolute()).exists():
        shards.parent.mkdir(parents=True, exist_ok=True)
        files, own = sorted(folder.glob("*/*")), tempfile.mkdtemp(dir=shards.parent)
        for number in range(3):  # the smallest class is in two, so that its files have stand-ins
            chosen = [file for file in files if int(file.stem) % (2 if file.parent.name == "dog" else 3) == number]
            write_tar(f"{own}/{number}.tar", {f"{file.parent.name}/{file.name}": file.read_bytes() for file in chosen})
        with contextlib.suppress(OSError):
            os.rename(own, shards)
    return shards


def _members(path):
    with tarfile.open(path) as tar:
        return {info.name: tar.extractfile(info).read() for info in tar}


def read(path):
    """A file, or a member of a tar."""
    pack, inside, name = str(path).partition(".tar/")
    return _members(f"{pack}.tar")[name] if inside else Path(path).read_bytes()


def cut_short(path, share):
    pack, inside, name = str(path).partition(".tar/")
    left = (data := read(path))[: int(len(data) * share)]
    write_tar(f"{pack}.tar", _members(f"{pack}.tar") | {name: left}) if inside else Path(path).write_bytes(left)


def write_shard(stem, rows, kinds=("jpg", "cls"), sidecars=()):
    """Sidecars list two failed downloads besides."""
    facts = [{name: row[name] for name in ("key", "label", "score")} | {"status": "success"} for row in rows]
    members = {}
    for row, own in zip(rows, facts):
        parts = {"jpg": row["jpg"], "cls": b"%d" % row["label"], "json": json.dumps(own).encode()}
        members |= {f"{row['key']}.{kind}": parts[kind] for kind in kinds}
    write_tar(f"{stem}.tar", members)
    if "stats" in sidecars:
        Path(f"{stem}_stats.json").write_text(json.dumps({"count": len(rows) + 2, "successes": len(rows)}))
    if "parquet" in sidecars:
        failed = [{"key": f"lost{at}", "label": 9, "score": 1.0, "status": "failed_to_download"} for at in range(2)]
        pq.write_table(pa.Table.from_pylist(failed[:1] + facts[::-1] + failed[1:]), f"{stem}.parquet")


def write_img2dataset(folder, shards, count, form="tar", failed=()):
    """Its files, with every fifth download and the `failed` shards lost. It gives the rows that have an image."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    kept = []
    for shard in range(shards):
        rows, stem = [], f"{folder}/{shard:05}"
        for own in records(shard, count)[::-1]:  # in the order in which they arrive
            lost = shard in failed or int(own["key"]) % 5 == 3
            row = {"similarity": own["score"], "caption": f"photo {own['key']}", "key": own["key"]}
            row |= {"url": f"https://example.com/{own['key']}.jpg?size=large", "width": None if lost else 16}
            row |= {"status": "failed_to_download" if lost else "success", "error_message": "404" if lost else None}
            rows.append(row | {"jpg": None if lost else own["jpg"] + random.Random(own["key"]).randbytes(4000)})
        table = pa.Table.from_pylist(rows)
        kinds = {"width": pa.int32(), "error_message": pa.string(), "jpg": pa.binary()}
        table = table.cast(pa.schema([(each.name, kinds.get(each.name, each.type)) for each in table.schema]))
        pq.write_table(table.drop_columns(["jpg"] * (form == "tar")), f"{stem}.parquet")
        kept += (good := [row for row in rows if row["jpg"]])
        Path(f"{stem}_stats.json").write_text(json.dumps({"count": count, "successes": len(good)}, indent=4))
        members = {}
        for row in good:
            facts = json.dumps({name: value for name, value in row.items() if name != "jpg"}, indent=4)
            parts = {"jpg": row["jpg"], "json": facts.encode(), "txt": row["caption"].encode()}
            members |= {f"{row['key']}.{ending}": data for ending, data in parts.items()}
        form == "tar" and write_tar(f"{stem}.tar", members)
    return kept


def write_shards(folder, counts, **options):
    """It gives every key."""
    shards = [records(shard, count) for shard, count in enumerate(counts)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shard, rows in enumerate(shards):
        if options.get("kinds") == "parquet":
            table = [{"image": {"bytes": r["jpg"], "path": f"{r['key']}.jpg"}} | r for r in rows]
            table = pa.Table.from_pylist(table).drop_columns(["jpg", "key"])
            pq.write_table(table, f"{folder}/{shard:03}.parquet", row_group_size=8)
        else:
            write_shard(f"{folder}/{shard:03}", rows, **options)
    return [row["key"] for rows in shards for row in rows]
