"""Where transformers is wrong, and how faults bear on a config."""

from collections.abc import Iterable, Mapping
from typing import Any

from packaging.specifiers import SpecifierSet

from archzoo_conformance.errors import Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.references import KnownFault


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
