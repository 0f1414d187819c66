from read_back import manifests_read_back  # noqa: F401
