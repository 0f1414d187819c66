import logging
import sys

import pytest
from hydra._internal.hydra import Hydra

from datamodules.cli.main import main


@pytest.fixture
def run(monkeypatch, capfd):
    """Run the command in this process, which saves importing PyTorch again. Gives its output, or its error."""

    def call(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["datamodules", *map(str, words)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(logging.root, "handlers", [])
        monkeypatch.setattr(Hydra, "get_mode", lambda *_, **__: None)  # which would compose the config a second time
        if not fails:
            main()
            return "".join(capfd.readouterr())
        with pytest.raises(SystemExit) as caught:
            main()
        assert caught.value.code
        return "".join(capfd.readouterr()) + str(caught.value.code)

    return call
