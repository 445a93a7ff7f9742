"""Finding plugins: through entry points, or registered by a script."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from types import SimpleNamespace
from typing import Any

import pluggy

from archzoo.errors import BadRequest
from archzoo.registry import plugin_index
from archzoo.registry.architecture import Architecture, Draft
from archzoo.registry.catalog import Catalog, NoMatch, UnknownArchitecture
from archzoo.registry.chat_format import ChatFormat
from archzoo.registry.reader import Reader

PROJECT = "archzoo"
_CORE = "archzoo-core"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class _Hooks:
    @_hookspec
    def archzoo_architectures(self) -> list[Architecture]:  # type: ignore[empty-body]
        """The architectures that this plugin provides."""

    @_hookspec
    def archzoo_readers(self) -> list[Reader]:  # type: ignore[empty-body]
        """The formats of weights file that this plugin reads."""

    @_hookspec
    def archzoo_drafts(self) -> list[Draft]:  # type: ignore[empty-body]
        """The families of drafts, for speculative decoding, that this plugin provides."""

    @_hookspec
    def archzoo_chat_formats(self) -> list[ChatFormat]:  # type: ignore[empty-body]
        """The markups of thinking and tool calls that this plugin describes."""


_KINDS = {
    "archzoo_architectures": Architecture,
    "archzoo_readers": Reader,
    "archzoo_drafts": Draft,
    "archzoo_chat_formats": ChatFormat,
}


class _Plugins:
    """The plugins of this process. It holds classes and maps, never a model."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.manager = pluggy.PluginManager(PROJECT)
        self.manager.add_hookspecs(_Hooks)
        self.provided: dict[str, list[Architecture | Reader | ChatFormat]] = {}
        self.failures: dict[str, BaseException] = {}
        self.waiting: dict[str, tuple[EntryPoint, plugin_index.Entry | None]] = {}
        """Installed, and not imported yet."""
        self.listed = False

    def discover(self, needed: Callable[[plugin_index.Entry], bool] = lambda _: True) -> None:
        """Import each plugin but those that the index describes, and that are not `needed`."""
        if not self.listed:
            self._list()
        for name, (point, entry) in list(self.waiting.items()):
            if name in self.waiting and (entry is None or entry.eager or needed(entry)):
                del self.waiting[name]  # first, for a plugin that asks the registry as it loads
                try:
                    self.add(point.load(), name)
                except (Exception, SystemExit) as error:
                    self.remove(name)
                    self.failures[name] = error
                except BaseException:  # interrupted: try again next time
                    self.waiting[name] = point, entry
                    raise

    def _list(self) -> None:
        found: dict[str, tuple[EntryPoint, plugin_index.Entry | None]] = {}
        for point in sorted(entry_points(group=PROJECT), key=lambda point: point.name):
            name = point.name
            if name in found:
                name += f"@{point.dist.name if point.dist else point.module}"
            found[name] = point, plugin_index.describing(name, point.value)
        # So that the order of plugins does not depend on when each is imported.
        self.provided |= {name: [] for name in found}
        self.waiting, self.listed = found, True

    def catalog(self) -> Catalog:
        found = [item for items in self.provided.values() for item in items]
        return Catalog([a for a in found if isinstance(a, Architecture)], dict(self.failures))

    def add(self, plugin: object, name: str) -> None:
        """Ask this plugin alone, so that its failure is its own."""
        if plugin is None:  # pluggy would take it as blocking the name
            raise BadRequest("it is None")
        if self.manager.is_registered(plugin):
            raise BadRequest(f"already registered as {self.manager.get_name(plugin)!r}")
        others = self.manager.get_plugins()
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            calls = {hook: self.manager.subset_hook_caller(hook, others) for hook in _KINDS}
            answers = [(hook, items) for hook, call in calls.items() for items in call()]
            if not answers or not all(isinstance(items, list | tuple) for _, items in answers):
                raise BadRequest(
                    "it needs a function archzoo_architectures(), marked with @archzoo.hookimpl, "
                    "that returns a list of Architecture, or archzoo_readers() for a list of "
                    "Reader, archzoo_drafts() for a list of Draft, or archzoo_chat_formats() for "
                    "a list of ChatFormat"
                )
            listed = [(hook, item) for hook, items in answers for item in items]
            for hook, item in listed:
                if not isinstance(item, _KINDS[hook]):
                    raise BadRequest(f"{hook}() listed {item!r}")
            self.provided[name] = [replace(item, plugin=name) for _, item in listed]
        except BaseException:
            self.remove(name)
            raise

    def remove(self, name: str) -> None:
        self.provided.pop(name, None)
        if self.manager.has_plugin(name):
            self.manager.unregister(name=name)


_plugins = _Plugins()


def architectures() -> Catalog:
    """Every architecture there is: a mapping from `model_type`, with class names as aliases."""
    with _plugins.lock:
        _plugins.discover()
        return _plugins.catalog()


def choose(raw: Mapping[str, Any], plugin: str | None, model: Sequence[str]) -> Architecture:
    """The architecture for a config, from the plugins that may claim it, or else from all."""
    with _plugins.lock:
        _plugins.discover(lambda entry: entry.may_claim(raw))
        some = _plugins.catalog()
    with suppress(NoMatch, UnknownArchitecture):
        if plugin is None:
            return some._match(raw)
    return architectures()._choose(raw, plugin, model)


def draft(raw: Mapping[str, Any]) -> Draft | None:
    """The family of drafts that claims a config, if any does."""
    with _plugins.lock:
        _plugins.discover(lambda _: False)
        return _plugins.catalog()._draft(raw)


def readers(core: object) -> list[Reader]:
    """Every reader there is. `core` is the plugin that holds core's own, which come first."""
    with _plugins.lock:
        _plugins.discover(lambda _: False)
        if _CORE not in _plugins.provided:
            _plugins.add(core, _CORE)
        provided = {_CORE: [], **_plugins.provided}
        return [item for items in provided.values() for item in items if isinstance(item, Reader)]


def chat_formats(template: str) -> list[ChatFormat]:
    """The formats that apply to a chat template. Those that a script registered come first."""
    with _plugins.lock:
        _plugins.discover(lambda entry: entry.may_mark_up(template))
        found = [item for items in reversed(_plugins.provided.values()) for item in items]
    formats = [item for item in found if isinstance(item, ChatFormat)]
    return [item for item in formats if all(marker in template for marker in item.markers)]


def register(plugin: object, name: str = "script") -> None:
    """Add a plugin without installing it, in place of any of the same name.

    `plugin` is a module with hooks, an `Architecture`, a `Draft`, a `Reader`, a `ChatFormat`, or a
    list of those four. What is registered under one name adds up; one with the same class name,
    suffixes or format name is replaced.
    """
    with _plugins.lock:
        _plugins.discover(lambda entry: entry is plugin_index.entries().get(name))
        before, old = _plugins.provided.get(name, []), _plugins.manager.get_plugin(name)
        if isinstance(plugin, Architecture | Reader | ChatFormat | list | tuple):
            new = list(plugin) if isinstance(plugin, list | tuple) else [plugin]
            items = {_identity(item): item for item in (*before, *new)}.values()
            plugin = _Holder(
                archzoo_architectures=hookimpl(
                    lambda: [item for item in items if not isinstance(item, Reader | ChatFormat)]
                ),
                archzoo_readers=hookimpl(
                    lambda: [item for item in items if isinstance(item, Reader)]
                ),
                archzoo_chat_formats=hookimpl(
                    lambda: [item for item in items if isinstance(item, ChatFormat)]
                ),
            )
        _plugins.remove(name)
        try:
            _plugins.add(plugin, name)
        except Exception as error:
            if old is not None:
                _plugins.add(old, name)
            raise BadRequest(f"cannot register the plugin {name!r}: {error}") from error
        _plugins.failures.pop(name, None)


def unregister(name: str = "script") -> None:
    """Forget a plugin. Models already loaded through it keep working."""
    with _plugins.lock:
        _plugins.discover(lambda entry: entry is plugin_index.entries().get(name))
        if name not in _plugins.provided:
            raise BadRequest(f"no plugin is named {name!r}")
        _plugins.remove(name)


def _identity(item: object) -> object:
    if isinstance(item, Architecture):
        return item.names[0]
    if isinstance(item, ChatFormat):
        return ChatFormat, item.name
    return tuple(item.suffixes) if isinstance(item, Reader) else id(item)


class _Holder(SimpleNamespace):
    """A plugin made of bare functions. Pluggy needs it to be hashable."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
