"""The checks of an architecture. Their names are here, where pytest can read them without torch."""

ENGINE = ("prefill", "decode", "greedy", "chunked", "ragged", "prefix")
"""Run for every example, on every backend and in every dtype."""
CONFIG = (
    *("weights", "defaults", "keys", "depth", "spellings", "wrapper", "quantised", "deterministic"),
)
"""Run in fp32 on the CPU's torch backend: they are about the plugin alone."""
ALL = (*ENGINE, "draft", "kernels", *CONFIG, "drawn")
OF_A_DRAFT = ("draft", "defaults", "keys")
"""A draft gets these and no others."""
GROUPS = {"engine": ENGINE, "config": CONFIG}
BUDGET = 4
"""How many cases Hypothesis draws for each architecture, unless told otherwise."""
