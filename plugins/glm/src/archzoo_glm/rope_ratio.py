"""ChatGLM's `rope_ratio`: ChatGLM2 divides positions by it; later ones multiply the base by it."""

import re
from typing import Literal

from archzoo import BadCheckpoint

Meaning = Literal["positions", "base"]


def meaning(ratio: float, name: str, vocab_size: int, length: int) -> Meaning:
    """No key states it. Go by the checkpoint's name, or else by the published models' values."""
    if generations := re.findall(r"(?:chatglm|glm-|codegeex)([234])(?!\d)", name.lower()):
        return "positions" if generations[-1] == "2" else "base"
    if ratio in (1, 50, 500) or vocab_size >= 151552:  # ChatGLM3's ratios, GLM-4's vocabulary
        return "base"
    if (ratio, length) == (16, 32768):  # ChatGLM2-6B-32K
        return "positions"
    raise BadCheckpoint(
        f"config.json does not say which ChatGLM this is, and so what rope_ratio={ratio:g} scales; "
        'add "rope_ratio_scales": "positions" (ChatGLM2) or "base" (ChatGLM3, GLM-4)'
    )
