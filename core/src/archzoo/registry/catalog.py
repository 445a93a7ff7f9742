"""The known architectures, and which of them a config.json means."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from archzoo.errors import BadCheckpoint, BadRequest, Unsupported, some, warn
from archzoo.registry import unknown, wrappers
from archzoo.registry.architecture import Architecture, Draft

_ROLE = re.compile(r"(Model)?(For[A-Z]\w*|LMHeadModel|Model)$")


class UnknownArchitecture(Unsupported, KeyError):
    __str__ = Unsupported.__str__


class NoMatch(Exception):
    """Whoever asked knows the remedy."""


class Catalog(Mapping[str, Architecture]):
    """Architectures by `model_type`; a class name finds one too.

    One that reuses another's `model_type` is listed under its class name, and two that share
    both are listed as `plugin:ClassName`. `failures` holds the exception of each plugin that broke.
    `drafts` lists the families of drafts, which are no models in their own right.
    """

    def __init__(self, found: Sequence[Architecture], failures: dict[str, BaseException]) -> None:
        self.failures = failures
        self.drafts = [item for item in found if isinstance(item, Draft)]
        self._found = [item for item in found if not isinstance(item, Draft)]
        self._listed: dict[str, Architecture] = {}
        for item in self._found:
            if self._of_type(item.model_type) == [item]:
                self._listed[item.model_type] = item
            elif self._of_class(item.names[0]) == [item]:
                self._listed[item.names[0]] = item
            else:
                self._listed[f"{item.plugin}:{item.names[0]}"] = item

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._listed))

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, name: str) -> Architecture:
        if name in self._listed:
            return self._listed[name]
        try:
            return self._only(self._of_type(name) or self._of_class(name), repr(name))
        except NoMatch as error:
            raise self._unknown(error, "`archzoo list` shows those installed.") from None

    def __repr__(self) -> str:
        return f"<architectures: {', '.join(self)}>"

    def _choose(
        self, raw: Mapping[str, Any], plugin: str | None, model: Sequence[str] = ("MODEL",)
    ) -> Architecture:
        """The architecture for a config: by both of its names, or else by `model_type`.

        `model` names the checkpoint in the commands that an error suggests.
        """
        chosen = self if plugin is None else self._of_plugin(plugin)
        try:
            return chosen._match(raw)
        except NoMatch as error:
            if plugin is not None:
                remedy = f"The plugin {plugin!r} has only {some(list(chosen))}."
            elif self.failures.keys() & {*unknown.shipped(raw)[-1:]}:
                remedy = "Its plugin is installed, but broken."
            else:
                remedy = unknown.remedy(raw, self, model)
            raise self._unknown(error, remedy) from None

    def _match(self, raw: Mapping[str, Any]) -> Architecture:
        if (draft := self._draft(raw)) is not None:
            raise BadRequest(
                f"this checkpoint is a draft ({draft.model_type}), which cannot run alone; load "
                "the model that it was trained for, and pass it as draft= (--draft on the "
                "command line)"
            )
        return self._by_names(raw)

    def _draft(self, raw: Mapping[str, Any]) -> Draft | None:
        """The family of drafts that claims a config, if any does."""
        claimants = [item for item in self.drafts if item.claims(raw)]
        if len(claimants) > 1:
            names = " and ".join(repr(item.plugin) for item in claimants)
            raise Unsupported(f"the plugins {names} each claim this draft; uninstall one")
        return claimants[0] if claimants else None

    def _by_names(self, raw: Mapping[str, Any]) -> Architecture:
        model_type, classes = raw.get("model_type"), raw.get("architectures") or []
        listed = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
        if not listed or not isinstance(model_type, str | None):
            raise BadCheckpoint(
                "config.json: model_type must be a name and architectures a list of names, "
                f"not {model_type!r} and {classes!r}"
            )
        if not model_type and not classes:
            raise BadCheckpoint("config.json has neither model_type nor architectures")
        wanted = f"model_type {model_type!r} with architectures {classes}"
        classes = [name.removeprefix("FSDP") for name in classes]  # FSDP2 renames the class
        if not model_type:
            named = [item for name in classes for item in self._of_class(name)]
            return self._only([i for i in named if not _holds_another(raw, i)], wanted)
        stems = {_stem(name) for name in classes}
        typed = [item for item in self._found if model_type in (item.model_type, *item.model_types)]
        typed = [item for item in typed if not _holds_another(raw, item)]
        if not typed and (wrapper := wrappers.known(raw)) is not None:
            return self._language_model(raw, wrapper, stems, wanted)
        named = [item for item in typed if set(classes) & set(item.names)]
        named = named or [item for item in typed if stems & {_stem(name) for name in item.names}]
        if named:
            return self._only(named, wanted)
        # A plugin that merely reuses a model_type must not get the original family's checkpoints.
        namesakes = [item for item in typed if _is_namesake(item, model_type)]
        by_type = self._of_type(model_type) or namesakes
        if not classes:
            return self._only(by_type, wanted)
        chosen = self._only([] if _stem(model_type) in stems else by_type, wanted)
        if _has_own_code(raw, classes):
            raise UnknownArchitecture(
                f"no plugin knows {wanted}, whose auto_map names code of its own; write a plugin "
                f"for it, or if it computes what {chosen.names[0]} does, put that name in "
                "config.json's architectures"
            )
        warn(f"no plugin knows {wanted}; going by model_type and running it as {chosen.names[0]}")
        return chosen

    def _language_model(
        self, raw: Mapping[str, Any], wrapper: wrappers.Wrapper, stems: set[str], wanted: str
    ) -> Architecture:
        """For a multimodal model that no plugin claims."""
        if wrapper.refusal is not None:
            raise UnknownArchitecture(
                f"the multimodal model {wrapper.name} cannot run as its language model "
                f"({wrapper.holds}): {wrapper.refusal}"
            )
        family = wrapper.family(raw)
        if family is None or (stems and stems.isdisjoint(map(_stem, wrapper.classes))):
            raise NoMatch(f"no architecture matches {wanted}")
        names: dict[str, Any] = {"model_type": family}
        if isinstance(text := raw.get(wrappers.SECTION), Mapping) and text.get("auto_map"):
            names |= {name: text.get(name) for name in ("architectures", "auto_map")}
        try:
            return self._by_names(names)
        except NoMatch:
            raise NoMatch(f"no architecture matches {wanted}") from None

    def _of_type(self, model_type: str) -> list[Architecture]:
        typed = [item for item in self._found if item.model_type == model_type]
        return [item for item in typed if _is_namesake(item, model_type)] or typed

    def _of_class(self, name: str) -> list[Architecture]:
        own = [item for item in self._found if item.names[0].lower() == str(name).lower()]
        return own or [item for item in self._found if name in item.names]

    def _of_plugin(self, plugin: str) -> "Catalog":
        """One plugin's architectures. Its distribution's name will do for its own."""
        name = re.sub(r"^archzoo[-_]", "", str(plugin))
        if name in self.failures:
            raise Unsupported(self._failure(name)) from self.failures[name]
        found = [item for item in self._found if item.plugin in (plugin, name)]
        if not found and any(item.plugin in (plugin, name) for item in self.drafts):
            raise BadRequest(
                f"the plugin {name!r} has only drafts, which cannot run alone; "
                "pass a draft's checkpoint as draft= (--draft on the command line)"
            )
        if not found:
            known = ", ".join(sorted({item.plugin for item in self._found})) or "none"
            raise BadRequest(f"no plugin is named {plugin!r}; installed plugins: {known}")
        return Catalog(found, {})

    def _failure(self, name: str) -> str:
        error = self.failures[name]
        return f"the plugin {name!r} failed to load: {type(error).__name__}: {error}"

    def _only(self, candidates: Sequence[Architecture], wanted: str) -> Architecture:
        candidates = list(dict.fromkeys(candidates))
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            claimants = " and ".join(f"{item.plugin!r} ({item.names[0]})" for item in candidates)
            raise UnknownArchitecture(
                f"the plugins {claimants} each claim {wanted}; choose one with plugin=NAME "
                "(--plugin NAME on the command line)"
            )
        raise NoMatch(f"no architecture matches {wanted}")

    def _unknown(self, error: NoMatch, remedy: str) -> UnknownArchitecture:
        failures = "".join(f" Note that {self._failure(name)}." for name in self.failures)
        return UnknownArchitecture(f"{error}. {remedy}{failures}")


def _holds_another(raw: Mapping[str, Any], item: Architecture) -> bool:
    """Whether a wrapper that the architecture claims has another family's language model.

    Only a family of transformers' is sure to be named in the section as it names itself.
    """
    if raw.get("model_type") == item.model_type:
        return False
    if wrappers.held(raw, item.config.section) in (None, item.model_type, *item.model_types):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return item.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _has_own_code(raw: Mapping[str, Any], classes: Sequence[str]) -> bool:
    """Whether one of the classes is remote code, which may compute anything."""
    code = raw.get("auto_map")
    targets = code.values() if isinstance(code, Mapping) else ()
    return any(str(target).rpartition(".")[2] in classes for target in targets)


def _stem(name: str) -> str:
    """A class name or `model_type` without its role, case, punctuation and a last "text"."""
    return re.sub(r"[^a-z0-9]", "", _ROLE.sub("", name).lower()).removesuffix("text")


def _is_namesake(item: Architecture, model_type: str) -> bool:
    """Whether this is the family that the `model_type` was named for, not a later reuse of it."""
    return _stem(item.names[0]) == _stem(model_type)
