"""Where transformers is wrong, and how faults bear on a config."""

from collections.abc import Iterable, Mapping
from typing import Any

from packaging.specifiers import SpecifierSet

from archzoo_conformance.errors import Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.references import KnownFault

_BASE_KEYS = "rope_theta", "partial_rotary_factor"


def _lost_base(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers 5 saved in `rope_parameters`, and drops once `rope_scaling` is added."""
    scaling, saved = config.get("rope_scaling"), config.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(saved, dict)):
        return {}
    return {key: saved[key] for key in _BASE_KEYS if key in saved and key not in scaling}


def _rope_table(config: Mapping[str, Any]) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _ignores_attn_factor(config: Mapping[str, Any]) -> bool:
    table = config.get(_rope_table(config)) or {}
    return table.get("attn_factor") not in (None, 1) and table.get("attention_factor") is None


def _attn_factor_mended(config: Mapping[str, Any]) -> dict[str, Any]:
    """The key multiplies the attention factor that transformers would have chosen."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    name = _rope_table(config)
    table = {key: value for key, value in config[name].items() if key != "attn_factor"}
    _, usual = ROPE_INIT_FUNCTIONS["yarn"](library.parse({**config, name: table}), "cpu")
    return {**config, name: table | {"attention_factor": usual * config[name]["attn_factor"]}}


TRANSFORMERS = [
    KnownFault(
        None,
        "it drops the RoPE base of rope_parameters where rope_scaling is given too",
        versions=">=5",
        when=_lost_base,
        mend=lambda c: {**c, "rope_scaling": _lost_base(c) | c["rope_scaling"]},
    ),
    KnownFault(
        None,
        "it ignores YaRN's attn_factor",
        versions=">=5",
        when=_ignores_attn_factor,
        mend=_attn_factor_mended,
    ),
    KnownFault(
        None,
        "it ignores rope_is_neox_style",
        versions=">=5",
        when=lambda c: c.get("rope_is_neox_style") is False,
    ),
]
"""In every family. One family's faults are its plugin's `KNOWN_FAULTS`."""


def mend(
    config: Mapping[str, Any], faults: Iterable[KnownFault], name: str, version: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The config to give a reference, and a note for each fault that was worked around."""
    notes = []
    for fault in faults:
        faulty = SpecifierSet(fault.versions)
        current = version is None or faulty.contains(version, prereleases=True)
        if current and fault.model_type in (None, config.get("model_type")) and fault.when(config):
            note = f"known fault of {name}{fault.versions}: {fault.reason}"
            if fault.mend is None:
                raise Skip(note)
            config = fault.mend(config)
            notes.append(f"{note}; it was given a mended config")
    return dict(config), notes
