"""A tokenizer's files, held in memory so that a loaded model no longer needs its folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from archzoo.checkpoint.source import Source
from archzoo.checkpoint.text_files import MAX_TABLE, parse_object
from archzoo.errors import ArchzooError, BadCheckpoint

CONFIG, TOKENIZER_JSON, TEKKEN = "tokenizer_config.json", "tokenizer.json", "tekken.json"
SETTINGS = (CONFIG, "special_tokens_map.json", "added_tokens.json")
SLOW_VOCABULARIES = ("*.model", "*.tiktoken", "vocab.*", "merges.txt")
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_NAMED_TEMPLATES = "additional_chat_templates/"
_TEMPLATES = (_TEMPLATE, _PROCESSOR_TEMPLATE, f"{_NAMED_TEMPLATES}*.jinja")
PATTERNS = (TOKENIZER_JSON, TEKKEN, *SLOW_VOCABULARIES, *SETTINGS, *_TEMPLATES)
"""Every file that can belong to a tokenizer, except its own code."""
_NOT_STAGED = ("vocab", "merges", "init_inputs", "auto_map", "chat_template")


class NoTemporarySpace(ArchzooError):
    """No fault of the checkpoint's, so it must not pass for a missing tokenizer."""


class TokenizerFiles:
    """Reads the files and parses none. A damaged one raises only when it is used."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.vocabulary = (
            source.matching([TOKENIZER_JSON])
            or source.matching([TEKKEN])
            or source.matching(SLOW_VOCABULARIES)
        )
        """The names of the vocabulary's files, in the best format that the source has."""
        names = [*self.vocabulary, *source.matching([*SETTINGS, *_TEMPLATES])]
        source.fetch(names)
        self._contents = {name: _read(source, name) for name in names}

    def read(self, name: str) -> bytes:
        """A file's bytes; a text file's are UTF-8 with no byte order mark and LF line ends."""
        if isinstance(content := self._contents[name], str):
            raise BadCheckpoint(content)
        return content

    def json(self, name: str) -> dict[str, Any]:
        """A JSON object, which is empty if there is no such file."""
        if name not in self._contents:
            return {}
        return parse_object(self.read(name).decode(), self.source.folder / name)

    def chat_templates(self) -> dict[str, str]:
        """The templates by name. As in transformers, files win over tokenizer_config.json."""
        if _TEMPLATE in self._contents:
            templates = {"default": self.read(_TEMPLATE).decode()}
        else:
            templates = self._templates_in(CONFIG) or self._templates_in(_PROCESSOR_TEMPLATE)
        named = (name for name in self._contents if name.startswith(_NAMED_TEMPLATES))
        return templates | {PurePosixPath(name).stem: self.read(name).decode() for name in named}

    def staged_files(self, defaults: Mapping[str, Any] | None = None) -> dict[str, bytes]:
        """The vocabulary and the settings for `staged`, over `defaults` for the settings."""
        settings = {name: self.json(name) for name in SETTINGS if name in self._contents}
        settings[CONFIG] = {**(defaults or {}), **settings.get(CONFIG, {})}
        for name in settings.keys() & SETTINGS[:2]:
            settings[name] = {
                key: value for key, value in settings[name].items() if _is_staged(key)
            }
        files = {name: json.dumps(document).encode() for name, document in settings.items()}
        return files | {name: self.read(name) for name in self.vocabulary}

    def _templates_in(self, name: str) -> dict[str, str]:
        stated = self.json(name).get("chat_template") or {}
        if isinstance(stated, str):
            return {"default": stated}
        if isinstance(stated, list) and all(isinstance(item, dict) for item in stated):
            stated = {str(item.get("name")): item.get("template") for item in stated}
        if not isinstance(stated, dict) or not all(isinstance(t, str) for t in stated.values()):
            raise BadCheckpoint(
                f"{self.source.folder / name}: chat_template must be a string or a list of "
                f"objects with a name and a template, not {stated!r:.80}"
            )
        return stated


@contextmanager
def staged(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A temporary folder of these files, since transformers reads tokenizers only from disk."""
    with ExitStack() as stack:
        try:
            temporary = stack.enter_context(TemporaryDirectory(prefix="archzoo-tokenizer-"))
            for name, content in files.items():
                Path(temporary, name).write_bytes(content)
        except OSError as error:
            raise NoTemporarySpace(
                f"cannot write the tokenizer's temporary files: {error.strerror}; "
                "free some space, or set TMPDIR to a folder that can be written"
            ) from None
        yield Path(temporary)


def _read(source: Source, name: str) -> bytes | str:
    """The file's content, or the reason why it cannot be read."""
    try:
        if name.endswith((".json", ".txt", ".jinja")):
            return (source.text(name) or "").encode().replace(b"\r\n", b"\n")
        [path] = source.find_all([name])
        if (size := path.stat().st_size) > MAX_TABLE:
            return f"{path} has {size:,} bytes; the limit is {MAX_TABLE:,}"
        return path.read_bytes()
    except (OSError, UnicodeError) as error:
        return f"cannot read {name} of {source.name}: {error}"
    except ArchzooError as error:
        return str(error)


def _is_staged(key: str) -> bool:
    """False for the templates, and for settings that can name another file or code."""
    return not key.endswith(("_file", "_files")) and key not in _NOT_STAGED
