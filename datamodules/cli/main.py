"""The `datamodules` command: picks a subcommand, and leaves the other arguments to Hydra."""

import argparse
import contextlib
import json
import logging
import re
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from datamodules.cli import bench, caching, check, describe, evaluate, folders, predict, preview, search, slurm, train
from datamodules.cli.config import CONFIG_MODULE, is_secret, packaged, plain
from datamodules.cli.keys import all_keys, check_keys, nearest
from datamodules.cli.scores import SCORES_FILE
from datamodules.errors import DataModulesError, DataWarning, SettingError, redact, suggest
from datamodules.storage.network import SECRET_NAMES
from datamodules.tasks.image_text import ImageTextDataModule
from datamodules.writing.guard import INPUTS

COMMANDS: dict[str, Callable[[DictConfig], float | None]] = {
    "train": train.run,
    "evaluate": evaluate.run,
    "predict": predict.run,
    "search": search.run,
    "preview": preview.run,
    "describe": describe.run,
    "check": check.run,
    "cache": caching.fill,
    "cache show": caching.show,
    "cache clear": caching.clear,
    "bench": bench.run,
}


def main() -> None:
    words = sys.argv[1:]
    name = next((name for name in (" ".join(words[:2]), *words[:1]) if name in COMMANDS), None)
    if name is None:
        asked = not words or words[0] in ("-h", "--help")
        print(_usage() if asked else f"Error: no command {words[0]!r}.{suggest(words[0], COMMANDS)}\n\n{_usage()}")
        sys.exit(0 if asked else 2)
    # Hydra's grammar has no room for a URL's query, unless it is in quotes.
    rest = [re.sub(r"^([^=]+=)(https?://[^']*\?[^']*)$", r"\1'\2'", word) for word in words[len(name.split()) :]]
    # Lightning appends overrides when it relaunches us, and argparse takes them only in one run.
    overrides = [word for word in rest if re.match(r"~|[^-][^=]*=", word)]
    flags = [word for word in rest if word not in overrides]
    if {"-m", "--multirun"} & set(flags) and any(map(_holds_secret, overrides)):
        sys.exit("Error: a sweep logs its overrides. Give credentials as '${oc.env:NAME}', or in the environment.")

    @hydra.main(version_base="1.3", config_path=f"pkg://{CONFIG_MODULE}", config_name="config")
    def job(config: DictConfig) -> float | None:
        sys.argv[1:] = [*name.split(), *flags, *overrides]
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _launch([*name.split(), *(flag for flag in flags if flag not in ("-m", "--multirun"))])
        try:
            return _run(COMMANDS[name], config)
        except Exception:
            if any(map(_holds_secret, overrides)):  # Hydra would print them above the traceback
                sys.exit(redact(traceback.format_exc()))
            raise

    leaves_no_files = name.startswith(("cache", "bench"))
    sys.argv[1:] = [*flags, folders.OVERRIDE, *(["hydra.run.dir=."] if leaves_no_files else []), *overrides]
    # Python 3.14 checks help texts as they are added, and refuses one of Hydra's that is made on demand.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        with folders.tidying():
            job()
    except SystemExit as exit:
        # Hydra says how to add a key that it does not know, which is seldom what was meant.
        if unknown := re.match(r"Could not override '([\w.]+)'", str(exit.__context__)):
            _offer_key(unknown[1])
        raise


def _offer_key(name: str) -> None:
    files = resources.files(CONFIG_MODULE).joinpath("datamodule").iterdir()
    tasks = (f"datamodule={Path(file.name).stem}" for file in files)
    known = {key for task in tasks for key in all_keys(packaged(task, "mixup=mixup", "sampler=multi_scale"))}
    if name not in known and name.count(".") < 2:  # deeper keys, as in datamodule.pixels, do have to be added
        print(nearest(name, known).strip(), file=sys.stderr)


def _usage() -> str:
    lines = [f"  {name:<13}{(command.__doc__ or '').splitlines()[0]}" for name, command in COMMANDS.items()]
    example = "datamodules train datamodule.data=photos/ datamodule.val_split=0.1"
    return "\n".join(
        [
            "Usage: datamodules COMMAND [OVERRIDE ...]",
            "",
            *lines,
            "",
            f"Example: {example}",
            "All settings: datamodules train --help",
        ]
    )


def _run(command: Callable[[DictConfig], float | None], config: DictConfig) -> float | None:
    usual = warnings.formatwarning

    def brief(message: Any, category: type[Warning], *where: Any) -> str:
        return f"Warning: {message}\n" if category is DataWarning else usual(message, category, *where)

    warnings.formatwarning = brief  # type: ignore[assignment]
    warnings.filterwarnings("ignore", ".*LeafSpec.*")  # Lightning's use of PyTorch, which a user cannot act on
    for namespace in ("pytorch_lightning", "lightning.pytorch"):  # the one imported last logs for both
        logging.getLogger(f"{namespace}.utilities.rank_zero").addFilter(_is_news)
    sys.path.append(str(Path.cwd()))
    try:
        with open_dict(config):  # the config.yaml of an older run lacks the newer keys
            config.merge_with({name: value for name, value in packaged().items_ex(False) if name not in config.keys()})  # noqa: SIM118
        check_keys(config, packaged())
        _check_serves(command, config)
        INPUTS[command] = [plain(config, key) for key in ("datamodule", "model", "ckpt_path", "embeddings")]
        return command(config)
    except (DataModulesError, OmegaConfBaseException) as error:
        sys.exit(f"Error: {error}")
    finally:
        INPUTS.clear()


def _check_serves(command: Callable[[DictConfig], float | None], config: DictConfig) -> None:
    if command in (evaluate.run, predict.run, search.run) or (
        command is train.run and not config.model.get("_target_")
    ):
        with contextlib.suppress(ImportError):  # it is reported when the DataModule is built
            kind = hydra.utils.get_object(config.datamodule._target_)
            if isinstance(kind, type) and issubclass(kind, ImageTextDataModule):
                raise SettingError(
                    "The command has no model and no scores for datamodule=image_text. `train` takes your own model as "
                    "model._target_=, and in Python `dm.score(*dm.embed_split(model))` scores it."
                )


def _is_news(record: logging.LogRecord) -> bool:
    return not re.match("💡|TPU available|Loading `train_dataloader`", record.getMessage())


def _launch(arguments: list[str]) -> float | None:
    """Run one job of a sweep as a command of its own, or each of its ranks would run the whole sweep again."""
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    place = [f"hydra.run.dir={json.dumps(str(folder), ensure_ascii=False)}", "hydra.mode=RUN"]
    given: Any = OmegaConf.to_container(settings.overrides)
    overrides = [*given["hydra"], *given["task"], *place]  # one of Hydra's own may be all that reads a key
    with subprocess.Popen([sys.executable, "-m", "datamodules", *arguments, *overrides]) as process:
        code = slurm.wait_for(process)
    if code:
        sys.exit(code)
    scores = json.loads(path.read_text()) if (path := folder / SCORES_FILE).exists() else {}
    trains = arguments[0] == "train"  # its settings must not be chosen on a test set
    return next((score for name, score in scores.items() if not (trains and name.startswith("test/"))), None)


def _holds_secret(override: str) -> bool:
    named = any(is_secret(name) for name in re.findall(r"(\w+)\s*[=:]", override) if name != "storage_options")
    literal = named or ("storage_options" in override and SECRET_NAMES.search(override))
    return bool(literal and "${" not in override) or redact(override) != override
