"""Copy a model's folder with its weights encrypted, under the key in ARCHZOO_AESGCM_KEY."""

import argparse
import shutil
from pathlib import Path

from archzoo import ArchzooError
from archzoo_aesgcm import SUFFIX, encrypt

parser = argparse.ArgumentParser(prog="python -m archzoo_aesgcm", description=__doc__)
parser.add_argument("source", type=Path)
parser.add_argument("dest", type=Path)
arguments = parser.parse_args()
try:
    weights = sorted(arguments.source.glob("*.safetensors"))
    if not weights:
        raise ArchzooError(f"{arguments.source} has no safetensors files; see `archzoo convert`")
    arguments.dest.mkdir(parents=True, exist_ok=True)
    for path in weights:
        encrypt(path, arguments.dest / (path.stem + SUFFIX))
    # Numbered shards need no index, and other files may be more copies of the weights.
    for path in arguments.source.iterdir():
        if path.suffix in (".json", ".jinja", ".model", ".txt") and ".index." not in path.name:
            shutil.copyfile(path, arguments.dest / path.name)
except (ArchzooError, OSError) as error:
    parser.error(str(error))
