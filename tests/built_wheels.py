"""Building a package's wheel, and reading its metadata."""

import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def wheel_of(source, folder):
    return Path(next(WheelBuilder(str(source)).build(directory=str(folder))))


def metadata_of(wheel):
    [info] = (entry for entry in zipfile.Path(wheel).iterdir() if entry.suffix == ".dist-info")
    return PathDistribution(info)
