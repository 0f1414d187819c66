"""Hydra configs, installed as `datamodules.conf`."""
