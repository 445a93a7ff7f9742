"""ChatGLM's `rope_ratio`: ChatGLM2 divides positions by it; later ones multiply the base by it."""

import re
import warnings
from typing import Literal

from archzoo import ArchzooWarning

Meaning = Literal["positions", "base"]


def meaning(ratio: float, name: str, vocab_size: int) -> Meaning:
    """No key states it. Go by the checkpoint's name, or else by what was published."""
    if generations := re.findall(r"(?:chatglm|glm-|codegeex)([234])(?!\d)", name.lower()):
        return "positions" if generations[-1] == "2" else "base"
    if ratio == 1 or vocab_size >= 151552:  # GLM-4's vocabulary
        return "base"
    guess: Meaning = "positions" if ratio == 16 else "base"  # only ChatGLM2-6B-32K has 16
    warnings.warn(
        f"config.json does not say which ChatGLM this is, so rope_ratio={ratio:g} is taken to "
        f'scale the {guess}; to settle it, add "rope_ratio_scales": "positions" (ChatGLM2) or '
        '"base" (ChatGLM3, GLM-4)',
        ArchzooWarning,
        stacklevel=2,
    )
    return guess
