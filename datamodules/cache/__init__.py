"""What is kept on disk, and in which formats. None of it holds anything that cannot be made again.

Numbers are little-endian, and checksums are XXH3-64. A sample's key is the XXH3-128 of its path, or of its URL without
password and query.

A version 2 cache is a folder `v2-<mode><max side>-<hash of the data's location and the pixels setting>` with:

- `about.json`: the version, location, mode and longest side.
- `0.pack`, `1.pack`, ...: entries, each followed by its key. A pack grows to 16 GiB.
- `index`: a hash table in levels of 1,024, 4,096, 16,384, ... buckets. A key's bucket is its first 8 bytes modulo that
  number, in the first level where it had room. A bucket has 16 slots: the key, then the entry's start (uint64), size
  and pack (uint32).
- `answers`, for a web server: a table like `index`, with the time (float64) at which each file was last asked about,
  and its stamp.

An entry has these parts:

- Chunks. Raw: bands of 32 rows of RGB, or of the picked channels in their own number type. Compact: one for each frame,
  a uint32 table (the offset of the JPEG's height, of each tile, and of its end), then a JPEG with a restart marker
  after each tile. A tile is the first of 4, 3, 5, 2 and 7 blocks that divides a row, or else the row.
- A table of each chunk's end and checksum, as uint64.
- For video, each frame's seconds, as float64.
- A trailer: the source's stamp (uint64); displayed height and width, stored height and width, frames, chunks and the
  kind (uint32); `DMCE`; the entry's version, now 3 (uint32); the checksum of everything from the table on (uint64).

For tiles there is a folder of its own, whose entries have version 4. Each band is there a row of chunks, 128 pixels
wide but for the last, and a mask is an entry too, with one channel of the values that it stores.

Bit 0 of the kind says that there are times, bits 1 to 7 what was lost in decoding, bits 8 to 15 the number type, and
the rest the channels, or 0 for 8-bit RGB. A remote mask's entry is its bytes, then their checksum with the stamp as the
seed. A damaged or stale entry is made again in the old one's place if it fits. Otherwise the old one's bytes count
towards the budget until the cache is cleared.

A stamp is the checksum of a file's location and version. A local file's version is `size/mtime/ctime#inode`, in
nanoseconds, and has no inode on FUSE, FAT, SMB and virtual machines' shared folders, whose numbers do not last. Entries
of versions 1 and 2 have no inode either, and `earlier.py` says which of them stay in use. On object storage other than
S3, a file that changes after a pass's listing is stored under its listed version, and made again in the next pass.

A version 1 cache, `v1-...`, has a file for each entry, named by its key, and every tile is a row. It is read where it
lies, and new entries go into packs.

A video's index is `indexes/video1-<XXH3-128 of its location and version>.index`, compressed by zlib. It is a line of
JSON, with the version, the lengths of four arrays, the time base and the picture's size and turn. The arrays follow as
int64 differences: the frames' timestamps, the keyframes' timestamps, where those are sought, and the damaged spans.

Under ShardSampler, a folder `v1-shards-<hash of the data's location>` has an `about.json`, the plans of running passes
(`shard_plans.py`), and files named `<XXH3-128 of a shard's location and version>-<its size>` with these endings:

- `.shard` for a copy of a tar, and `.table` for one of a Parquet file.
- `.cells` for a Parquet file's images: the file's size (uint64), a line of JSON with the rows and columns, each cell's
  start and size (int64), and the images.
- `.<hash of the rules>.index`, with 0 for the size: its samples, as a stored index.

`index_file.py` describes the stored indexes, and `checked.py` the hashes of the JPEGs that are known to be whole.

Windows neither replaces nor deletes a file that is open. Packs are written in place, so jobs share a cache there too. A
stale index that another job has open stays on disk unused, and `cache clear` names the file that is in use and stops.
"""
