"""Where the commands write."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from datamodules.errors import SettingError
from datamodules.writing.guard import check_output


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def check_run_folder(*names: str) -> None:
    """Before any work is done that would end in these files."""
    for name in names:
        check_output(run_folder() / name, "Choose another folder with hydra.run.dir=.")


def output_path(config: DictConfig, default: str, suffixes: tuple[str, ...]) -> Path:
    """The `output` setting, or else a file in the run's folder. It is checked before any work is done."""
    path = run_folder() / default if config.output is None else Path(str(config.output)).expanduser()
    if path.suffix.lower() not in suffixes:
        raise SettingError(f"output={config.output} must end in {' or '.join(suffixes)}.")
    check_output(path, "Choose another name with output=.")
    return path
