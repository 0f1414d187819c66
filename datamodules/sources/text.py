from datamodules.tables.text import *  # noqa: F403
