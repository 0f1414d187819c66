from datamodules.tables.cells import *  # noqa: F403
