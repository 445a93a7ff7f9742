"""Where transformers is wrong, and how faults bear on a config."""

from collections.abc import Iterable, Mapping
from typing import Any

from packaging.specifiers import SpecifierSet

from archzoo_conformance.errors import Skip
from archzoo_conformance.references import KnownFault

UNCACHED = "archzoo_uncached"
"""A key that a mended config sets to have the reference decode without its cache."""
ATTRIBUTES = "archzoo_attributes"
"""Another, for constants in the reference's code: {class name: {attribute: value}}."""


def _dbrx_base(config: Mapping[str, Any]) -> Any:
    return (config.get("attn_config") or {}).get("rope_theta")


def _dbrx_overlooked(config: Mapping[str, Any]) -> bool:
    """Saving such a model writes the default beside the published base."""
    used = (config.get("rope_parameters") or config).get("rope_theta", 10000)
    return used == 10000 and _dbrx_base(config) not in (None, 10000)


def _dbrx_mended(config: Mapping[str, Any]) -> dict[str, Any]:
    base = {"rope_theta": _dbrx_base(config)}
    table = config.get("rope_parameters")
    return {**config, **({"rope_parameters": table | base} if table else base)}


def _olmo3_tables(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    scaling = dict(config.get("rope_scaling") or {})
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    rest = {k: v for k, v in config.items() if k not in ("rope_theta", "rope_scaling")}
    return rest | {
        "rope_parameters": {"sliding_attention": plain, "full_attention": plain | scaling}
    }


def _phi3_scaling(config: Mapping[str, Any]) -> Any:
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return table.get("rope_type", table.get("type"))


def _phi3_longrope(config: Mapping[str, Any]) -> dict[str, Any]:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    return {**config, name: config[name] | {"rope_type": "longrope"}}


def _gpt_oss_gate(config: Mapping[str, Any]) -> dict[str, float]:
    """What the config states, where it is not what the code has."""
    fixed = {"alpha": 1.702, "limit": 7.0}
    stated = {name: config.get(f"swiglu_{name}", value) for name, value in fixed.items()}
    return {name: value for name, value in stated.items() if value != fixed[name]}


TRANSFORMERS = [
    KnownFault(
        "gemma",
        'it takes hidden_act "gelu" for the exact form, where the family means tanh',
        versions=">=5,<5.27.1",
        when=lambda c: c.get("hidden_act") == "gelu",
        mend=lambda c: {**c, "hidden_act": "gelu_pytorch_tanh"},
    ),
    KnownFault(
        "phi3",
        'it refuses LongRoPE under its first name, "su"',
        versions=">=5,<5.27.1",
        when=lambda c: _phi3_scaling(c) == "su",
        mend=_phi3_longrope,
    ),
    KnownFault(
        "phi3",
        "its generate forgets the earlier tokens when LongRoPE turns to the long factors",
        versions=">=5,<5.27.1",
        when=lambda c: _phi3_scaling(c) in ("longrope", "yarn"),
        mend=lambda c: {**c, UNCACHED: True},
    ),
    KnownFault(
        "gpt_oss",
        "it ignores swiglu_limit and swiglu_alpha",
        versions=">=5,<5.27.1",
        when=_gpt_oss_gate,
        mend=lambda c: {**c, ATTRIBUTES: {"GptOssExperts": _gpt_oss_gate(c)}},
    ),
    KnownFault(
        "dbrx",
        "it ignores attn_config.rope_theta and turns with base 10000",
        versions=">=5",
        when=_dbrx_overlooked,
        mend=_dbrx_mended,
    ),
    KnownFault(
        "olmo3",
        "it gives a top-level rope_theta to the full layers only",
        versions=">=5",
        when=lambda c: "rope_theta" in c and "rope_parameters" not in c,
        mend=_olmo3_tables,
    ),
    KnownFault(
        "gemma3_text",
        "it reads attn_logit_softcapping but never applies it",
        versions=">=5",
        when=lambda c: c.get("attn_logit_softcapping"),
    ),
    KnownFault(
        None,
        "it ignores rope_is_neox_style",
        versions=">=5",
        when=lambda c: c.get("rope_is_neox_style") is False,
    ),
]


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
