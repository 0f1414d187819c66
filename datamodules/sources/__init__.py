"""Which samples exist: folders, lists, archives, datasets and benchmark layouts."""
