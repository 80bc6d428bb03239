"""Executes the user's plugins, and reloads the user's modules whose source has changed."""

import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from lit_srm.config.source_graph import SourceGraph
from lit_srm.errors import UserError, format_user_exception, require
from lit_srm.registry import REGISTRIES

_PLUGIN_MODULE = "lit_srm_plugin"
# For each source file, the digests that the files of its graph had when it was last imported.
_imported_digests: dict[Path, dict[Path, str]] = {}


def resolve_plugin(plugin: str) -> Path:
    path = Path(plugin).expanduser().resolve()
    require(path.is_file() and Path(plugin).suffix == ".py", f"the plugin {plugin} is not a Python file")
    return path


def deduplicate_plugins(plugins: Iterable[str]) -> list[str]:
    """Return the first path in `plugins` for each distinct file."""
    spellings: dict[Path, str] = {}
    for plugin in filter(None, plugins):
        spellings.setdefault(Path(plugin).expanduser().resolve(), plugin)
    return list(spellings.values())


def _list_registered_classes() -> dict[tuple[str, str], type]:
    return {(registry.kind, name): cls for registry in REGISTRIES.values() for name, cls in registry.registered.items()}


def load_plugins(plugins: Sequence[str]) -> None:
    paths = [resolve_plugin(plugin) for plugin in plugins]
    # Append, so that class paths resolve to the user's files and those files shadow no library.
    for directory in (Path.cwd(), *(path.parent for path in paths)):
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
    reload_changed_modules(SourceGraph(paths))
    owners: dict[tuple[str, str], str | None] = {}
    for index, (plugin, path) in enumerate(zip(plugins, paths, strict=True)):
        previous_classes = _list_registered_classes()
        _execute_plugin(plugin, path, f"{_PLUGIN_MODULE}_{index}" if index else _PLUGIN_MODULE)
        for (kind, name), cls in _list_registered_classes().items():
            if cls is not previous_classes.get((kind, name)):
                file = getattr(sys.modules.get(cls.__module__), "__file__", None)
                owner = owners.setdefault((kind, name), file)
                require(owner == file, f"both {owner} and {file} register the {kind} {name!r}")


def load_plugins_and_modules(names: Sequence[str]) -> None:
    """Load each of `names`: a Python file, or a module that registers environments."""
    module_names = [name for name in names if re.fullmatch(r"[\w.]+", name) and not name.endswith(".py")]
    load_plugins(deduplicate_plugins(name for name in names if name not in module_names))
    for module_name in module_names:
        import_env_module_lazily(module_name)


def import_env_module_lazily(module_name: str) -> None:
    # Gymnasium and NumPy would double the time in which a mistyped name is reported.
    from lit_srm.envs.gymnasium_env import import_env_module

    import_env_module(module_name)


def _execute_plugin(plugin: str, path: Path, module_name: str) -> None:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    # jsonargparse finds a class's signature through its module.
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        # Bypass the bytecode cache, which misses an edit that keeps the file's size and mtime in seconds.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(f"the plugin {plugin} fails: {format_user_exception(error)}") from error


def reload_changed_modules(graph: SourceGraph) -> None:
    """Reload the modules of `graph` if one has changed, so that old code does not run under the new digest."""
    digests = {path: source_file.digest for path, source_file in graph.files.items()}
    loaded_modules = {path: sys.modules[file.name] for path, file in graph.files.items() if file.name in sys.modules}

    def is_stale(path: Path) -> bool:
        if path not in _imported_digests:
            return path.stat().st_mtime > psutil.Process().create_time()
        return any(digests.get(dependency, digest) != digest for dependency, digest in _imported_digests[path].items())

    if any(map(is_stale, loaded_modules)):
        for path, module in loaded_modules.items():
            try:
                importlib.reload(module)
            except Exception as error:
                raise UserError(
                    f"{path} has changed, and reloading it fails: {format_user_exception(error)}"
                ) from error
    _imported_digests.update(dict.fromkeys(digests, digests))
