"""Finding plugins: through entry points, or registered by a script."""

import threading
from dataclasses import replace
from importlib.metadata import entry_points
from types import SimpleNamespace

import pluggy

from archzoo.errors import BadRequest
from archzoo.registry.architecture import Architecture, Draft
from archzoo.registry.catalog import Catalog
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
        self.discovered = False

    def discover(self) -> None:
        if self.discovered:
            return
        self.discovered = True
        try:
            for point in sorted(entry_points(group=PROJECT), key=lambda point: point.name):
                name = point.name
                if name in self.provided or name in self.failures:
                    name += f"@{point.dist.name if point.dist else point.module}"
                try:
                    self.add(point.load(), name)
                except (Exception, SystemExit) as error:
                    self.failures[name] = error
        except BaseException:  # interrupted: start again next time
            for name in list(self.provided):
                self.remove(name)
            self.failures.clear()
            self.discovered = False
            raise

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
        found = [item for items in _plugins.provided.values() for item in items]
        return Catalog([a for a in found if isinstance(a, Architecture)], dict(_plugins.failures))


def readers(core: object) -> list[Reader]:
    """Every reader there is. `core` is the plugin that holds core's own, which come first."""
    with _plugins.lock:
        _plugins.discover()
        if _CORE not in _plugins.provided:
            _plugins.add(core, _CORE)
        provided = {_CORE: [], **_plugins.provided}
        return [item for items in provided.values() for item in items if isinstance(item, Reader)]


def chat_formats() -> list[ChatFormat]:
    """Every chat format there is. Those that a script registered come first."""
    with _plugins.lock:
        _plugins.discover()
        found = [item for items in reversed(_plugins.provided.values()) for item in items]
        return [item for item in found if isinstance(item, ChatFormat)]


def register(plugin: object, name: str = "script") -> None:
    """Add a plugin without installing it, in place of any of the same name.

    `plugin` is a module with hooks, an `Architecture`, a `Draft`, a `Reader`, a `ChatFormat`, or a
    list of those four. What is registered under one name adds up; one with the same class name,
    suffixes or format name is replaced.
    """
    with _plugins.lock:
        _plugins.discover()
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
        _plugins.discover()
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
