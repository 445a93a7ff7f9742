"""A tokenizer's files, copied into the form in which transformers reads them rightly."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = "chat_template.jinja"


@contextmanager
def staged(source: Source, vocabulary: Sequence[str]) -> Iterator[Path]:
    """A temporary folder of plain UTF-8, with no setting that points at another file.

    Left to itself, transformers fails on UTF-16, and puts a byte order mark into every chat prompt.
    """
    settings = {name: found for name in SETTINGS if (found := source.json(name)) is not None}
    texts = {
        name: json.dumps({k: v for k, v in found.items() if name == SETTINGS[2] or _is_inert(k)})
        for name, found in settings.items()
    }
    template = source.text(_TEMPLATE)
    if template is None and not settings.get(SETTINGS[0], {}).get("chat_template"):
        template = (source.json("chat_template.json") or {}).get("chat_template")
    if isinstance(template, str):
        texts[_TEMPLATE] = template
    with TemporaryDirectory(prefix="archzoo-tokenizer-") as temporary:
        folder = Path(temporary)
        try:
            for name in source.matching(vocabulary):
                if name.endswith((".json", ".txt")):
                    texts[name] = source.text(name) or ""
                else:
                    shutil.copyfile(source.find_all([name])[0], folder / name)
            for name, text in texts.items():
                (folder / name).write_bytes(text.replace("\r\n", "\n").encode())
        except (OSError, UnicodeError) as error:
            raise ArchzooError(f"cannot read the tokenizer of {source.name}: {error}") from None
        yield folder


def _is_inert(key: str) -> bool:
    return not key.endswith(("_file", "_files")) and key not in ("vocab", "merges", "init_inputs")
