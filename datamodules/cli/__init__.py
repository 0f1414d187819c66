"""The `datamodules` command. The only package that imports Hydra."""
