"""Text, JSON and Parquet as typed Arrow tables, read exactly as a `Dialect` says."""
