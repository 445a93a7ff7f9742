"""Each text decoder of the pinned transformers is shipped, or is listed in the docs as left out."""

import re

from zoo import kit
from zoo.decoders import text_decoders

DOCUMENT = (kit.ROOT / "docs/architectures.md").read_text()


def listed(heading):
    """The names in the first column of a section's table, from the rows that give a reason."""
    section = DOCUMENT.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \| \S.* \|$", section, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(.*?)`", cell)]


def test_what_is_not_shipped_is_listed_once():
    shipped = {name for a in kit.shipped().values() for name in (a.model_type, *a.model_types)}
    missing = sorted(set(text_decoders()) - shipped)
    assert sorted(listed("Left out")) == missing


def test_at_most_five_are_left_out():
    assert len(listed("Left out")) <= 5
