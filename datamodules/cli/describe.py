"""`datamodules describe`."""

from omegaconf import DictConfig

from datamodules.cli.config import build_datamodule
from datamodules.cli.outputs import output_path


def run(config: DictConfig) -> None:
    """Print the data's manifest, and with output=FILE.yaml save it."""
    dm = build_datamodule(config)
    path = None if config.output is None else output_path(config, "", (".yaml", ".yml"))
    dm.prepare_data()
    print("".join(f"# {heading}: {' '.join(text.splitlines())}\n" for heading, text in dm.read_catalog().understood()))
    print(dm.manifest, end="")
    if path is not None:
        dm.manifest.save(path)
        print(f"\n# Wrote {path}. Use it as datamodule.data={path}")
