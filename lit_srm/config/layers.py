"""Merges the files of conf/ that the selectors specify with the user's files. Does not import torch."""

import argparse
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_srm import catalog
from lit_srm.augment.spec import AugmentationSpec
from lit_srm.config.aliases import parse_count, resolve_alias
from lit_srm.config.encoders import load_encoder_defaults
from lit_srm.config.inspection import TrustedCode, UnloadedCode, normalize_flags
from lit_srm.config.user_modules import deduplicate_plugins, import_env_module_lazily, load_plugins
from lit_srm.config_yaml import PlainScalar, convert_scalars
from lit_srm.errors import UserError, match_name, require
from lit_srm.methods import (
    ALGORITHMS,
    load_method_settings,
    load_preset_settings,
    normalize_class_name,
    parse_extensions,
)
from lit_srm.nets.encoders.registry import DEFAULT_ENCODER, ENCODERS


def _parse_operand(operand: object) -> float:
    """Convert a resolver's argument to a number. OmegaConf passes `010` as a string, which `*` would repeat."""
    number = convert_scalars(PlainScalar(operand))
    require(type(number) in (int, float), f"{operand!r} is not a number")
    return number


OmegaConf.register_resolver("times", lambda a, b: _parse_operand(a) * _parse_operand(b), replace=True)
OmegaConf.register_resolver("over", lambda a, b: _parse_operand(a) / _parse_operand(b), replace=True)
OmegaConf.register_resolver(
    "by_domain", lambda task, default, values: values.get(task.partition("-")[0], default), replace=True
)

# Each selector adds a config layer, so selectors are resolved before all other settings.
SELECTOR_HELP = {
    "preset": "the sizes, budget and evaluation protocol",
    "algo": "the algorithm: a name, or the import path of a class",
    "extensions": "methods to add to the algorithm, as names or import paths joined by +, such as curl+soda",
    "encoder": "the encoder: a name, or the import path of a class; its arguments are --encoder_args.*",
    "task": "a task of the dm_control suite, as domain-task, or a Gymnasium environment, as gym:ID or gym:module:ID",
    "aug": "augmentations in addition to the algorithm's: a+b chains, a|b chooses, a@0.5 sets a probability",
    "algo_aug": "the strong augmentation that belongs to the algorithm, applied before `aug`",
}
_SECTIONS = (
    "trainer",
    "model",
    "data",
    "env",
    "evaluation",
    "checkpoint",
    "speed",
    "encoder_args",
    "augment",
    "extension",
)


@dataclass(frozen=True)
class LayeredConfig:
    """The merged files in `settings`, and the remaining command-line arguments in `overrides`, which take precedence.

    Attributes:
        extensions: The names that the selector `extensions` lists.
        optional_model_keys: The keys of `model` that only the preset sets, and that an algorithm need not have.
        user_env_keys: The keys of `env` that the user's files and values set.
        replace_env: Merges the same layers for another `task` and `env` section.
    """

    settings: dict[str, Any]
    overrides: list[str]
    extensions: list[str]
    optional_model_keys: frozenset[str]
    strong_augmentation: AugmentationSpec
    plugins: list[str]
    trusted: TrustedCode | None
    unloaded: UnloadedCode
    user_env_keys: frozenset[str]
    replace_env: Callable[[Mapping[str, Any]], "LayeredConfig"]

    @property
    def loaded_encoder(self) -> str:
        return DEFAULT_ENCODER if self.unloaded.encoder else self.settings["encoder"]

    @property
    def loaded_augmentation(self) -> AugmentationSpec:
        return self.strong_augmentation.exclude_terms(self.unloaded.terms)

    def list_unloaded_selectors(self) -> list[tuple[str, str]]:
        """Return the key and value of each unloaded plugin, and of each selector with an unloaded class path."""
        term_names = [term.name for term in self.unloaded.terms]
        selectors = [("plugin", plugin) for plugin in self.unloaded.plugins]
        for key in ("algo_aug", "aug", "algo", "extensions"):
            names = term_names if key in ("algo_aug", "aug") else self.unloaded.list_classes()
            if any("." in name and name in self.settings[key] for name in names):
                selectors.append((key, self.settings[key]))
        return selectors


def load_layered_config(arguments: list[str], trusted: TrustedCode | None = None) -> LayeredConfig:
    """Call `merge_layers` with the selectors, files and plugins in the arguments of `lit-srm fit`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in SELECTOR_HELP:
        parser.add_argument(f"--{name}")
    parser.add_argument("--plugin", action="append", default=[])
    parser.add_argument("-c", "--config", action="append", type=Path, default=[])
    try:
        options, flags = parser.parse_known_args(normalize_flags(arguments))
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    return merge_layers(vars(options), options.config, plugins=options.plugin, flags=flags, trusted=trusted)


def merge_layers(
    selectors: Mapping[str, str | None],
    files: Sequence[Path],
    values: Mapping[str, Any] | None = None,
    *,
    plugins: Sequence[str] = (),
    flags: Sequence[str] = (),
    trusted: TrustedCode | None = None,
) -> LayeredConfig:
    """Merge the layers of a config.

    In increasing precedence: base, preset, algorithm, extensions, task, augmentations, `files`, `values`, `flags`.

    Args:
        selectors: The values for keys of `SELECTOR_HELP`; None selects the default.
        values: Settings by their dotted keys.
        trusted: If given, no other user code is executed.
    """
    with report_config_errors():
        layers = [_nest_settings(catalog.read_user_yaml(path), str(path)) for path in files]
        layers.append(_nest_settings(values or {}, "overrides"))
        return _build_layered_config(selectors, layers, plugins, list(flags), trusted)


@contextlib.contextmanager
def report_config_errors() -> Iterator[None]:
    """Convert the errors of interpolation to `UserError`."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"cannot resolve {error.full_key or 'a setting'}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError("the config's keys, values or interpolations are nested too deeply") from None


def is_section(key: str) -> bool:
    return key in _SECTIONS or bool(re.fullmatch(r"model\.net|(augment|extension)\.[^.]+", key))


def _build_layered_config(
    selectors: Mapping[str, str | None],
    files: Sequence[DictConfig],
    extra_plugins: Sequence[str],
    overrides: list[str],
    trusted: TrustedCode | None,
) -> LayeredConfig:
    user_config = _merge_config_layers(*files)
    file_plugins = [_list_plugins(_merge_config_layers(user_config, file)) for file in files if "plugin" in set(file)]
    plugins = deduplicate_plugins(itertools.chain(*file_plugins, extra_plugins))
    loaded_plugins = [plugin for plugin in plugins if trusted is None or trusted.includes_plugin(plugin)]
    load_plugins(loaded_plugins)
    allow_unknown = loaded_plugins != plugins

    base = catalog.read_yaml(catalog.CONFIG_DIRECTORY / "base.yaml")
    preset, task = (_resolve_selector(name, selectors, user_config, base) for name in ("preset", "task"))
    preset_settings = load_preset_settings(preset, task)
    task_defaults = catalog.load_task_defaults(task)
    defaults = _merge_config_layers(base, {"env": task_defaults.pop("env")}, preset_settings, task_defaults)
    algo, extensions = (
        _resolve_selector(name, selectors, user_config, defaults, allow_unknown) for name in ("algo", "extensions")
    )
    extension_names = parse_extensions(extensions, allow_unknown)
    is_algorithm_loaded = trusted is None or trusted.includes_class(ALGORITHMS, algo)
    merged_defaults = _merge_config_layers(
        defaults,
        _load_class_defaults(algo, preset) if is_algorithm_loaded and algo not in catalog.list_names("algo") else {},
        load_method_settings(algo, extension_names, preset),
        catalog.load_task_entry(task, preset),
    )
    if not is_algorithm_loaded:
        # Only the class knows which of these keys it has.
        merged_defaults.pop("model", None)
    algo_aug, aug = (
        _resolve_selector(name, selectors, user_config, merged_defaults, allow_unknown) for name in ("algo_aug", "aug")
    )
    encoder = _resolve_selector("encoder", selectors, user_config, merged_defaults, allow_unknown)
    merged_defaults = _merge_config_layers(merged_defaults, load_encoder_defaults(encoder, preset))
    strong_augmentation = AugmentationSpec.parse(algo_aug, allow_unknown) + AugmentationSpec.parse(aug, allow_unknown)
    augmentations = [term.load_default_settings(preset) for term in strong_augmentation.iter_terms()]
    method_augment_settings = merged_defaults.pop("augment", {})
    augmentations += [
        {"augment": {term.config_key: method_augment_settings[term.config_key]}}
        for term in strong_augmentation.iter_terms()
        if term.config_key in method_augment_settings
    ]
    augmentations += [
        {"augment": {term.config_key: {"p": term.p}}} for term in strong_augmentation.iter_terms() if term.p is not None
    ]
    # Stored runs have a single plugin as a string.
    plugin = plugins if len(plugins) > 1 else next(iter(plugins), None)
    resolved_selectors = {
        "preset": preset,
        "algo": algo,
        "task": task,
        "aug": aug,
        "algo_aug": algo_aug,
        "plugin": plugin,
    }
    settings: Any = OmegaConf.to_container(
        _merge_config_layers(
            merged_defaults,
            *augmentations,
            user_config,
            resolved_selectors,
            {"extensions": extensions, "encoder": encoder},
        )
    )
    unloaded = UnloadedCode()
    if trusted:
        unloaded = trusted.extract_unloaded(plugins, strong_augmentation, extension_names, settings, overrides)
    if module_name := catalog.get_task_module(task):
        if trusted is None or trusted.includes_task(task):
            import_env_module_lazily(module_name)
        else:
            unloaded.modules.append(module_name)
    user_model = OmegaConf.to_container(user_config).get("model")  # type: ignore[union-attr]
    optional_keys = frozenset(preset_settings.get("model", ())) - set(
        user_model if isinstance(user_model, dict) else ()
    )

    def replace_env(values: Mapping[str, Any]) -> LayeredConfig:
        new_files = [*files, OmegaConf.create(dict(values))]
        return _build_layered_config({**selectors, "task": None}, new_files, extra_plugins, overrides, trusted)

    user_env = user_config.get("env")
    return LayeredConfig(
        settings,
        overrides,
        extension_names,
        optional_keys,
        strong_augmentation,
        plugins,
        trusted,
        unloaded,
        frozenset(map(str, user_env) if isinstance(user_env, DictConfig) else ()),
        replace_env,
    )


def _load_class_defaults(algo: str, preset: str) -> dict[str, Any]:
    """Return the `model` section that a user-defined algorithm inherits from its built-in base class."""
    name = getattr(ALGORITHMS.resolve(algo), "defaults_name", None)
    return {"model": load_method_settings(name, [], preset).get("model", {})}


def _normalize_selector(kind: str, name: object, allow_unknown: bool) -> str:
    if kind == "encoder":
        return normalize_class_name(ENCODERS, str(name), allow_unknown)
    if kind in ("aug", "algo_aug"):
        return str(AugmentationSpec.parse(str(name), allow_unknown))
    if kind == "algo":
        return normalize_class_name(ALGORITHMS, str(name), allow_unknown)
    if kind == "extensions":
        return "+".join(parse_extensions(str(name), allow_unknown)) or "none"
    return catalog.match_task(str(name)) if kind == "task" else match_name(kind, str(name), catalog.list_names(kind))


def _resolve_selector(
    kind: str,
    selectors: Mapping[str, str | None],
    user_config: DictConfig,
    defaults: DictConfig,
    allow_unknown: bool = False,
) -> str:
    configured_name = user_config[kind] if kind in set(user_config) else None
    require(
        not isinstance(configured_name, ListConfig | DictConfig),
        f"{kind} must be one name, not {configured_name}; + chains augmentations or extensions, "
        "and `lit-srm sweep` takes lists",
    )
    requested, configured = (
        None if name is None else _normalize_selector(kind, name, allow_unknown)
        for name in (selectors.get(kind), configured_name)
    )
    # A saved config contains every setting of its selectors, so a different selector would change only the label.
    require(
        None in (requested, configured) or requested == configured,
        f"the requested {kind} {requested} contradicts `{kind}: {configured}` in the config file; remove one of them",
    )
    return requested or configured or defaults[kind]


def _iter_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting. An empty section has none."""
    for name, value in settings.items():
        key = f"{prefix}{name}" if prefix else resolve_alias(str(name), value)
        if not is_section(key):
            yield "seed_everything" if key == "seed" else key, parse_count(key, value)
        elif value is not None:
            require(isinstance(value, Mapping), f"{key} is a section, so it must contain settings, not {value!r}")
            yield from _iter_settings(value, f"{key}.")


def _nest_settings(settings: Mapping[str, Any], source: str) -> DictConfig:
    nested = OmegaConf.create()
    values: dict[str, Any] = {}
    for key, value in _iter_settings(settings):
        require(values.setdefault(key, value) is value or values[key] == value, f"{source} sets {key} twice")
        try:
            OmegaConf.update(nested, key, _convert_setting(key, value))
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"{source}: invalid value for {key}: {str(error).splitlines()[0]}") from None
    return nested


def _convert_setting(key: str, value: Any) -> Any:
    """Convert scalars, except those such as `010` or `off`, which jsonargparse converts by the setting's type."""
    converted = convert_scalars(value)
    # jsonargparse may not know the types below an option, and would leave `trainer.devices: 1` as the text "1".
    is_below_option = re.match(r"(trainer|augment\.[^.]+)\.[^.]+\.", key)
    if is_below_option or ("." in key and isinstance(converted, int | float) and str(converted) == value):
        return converted
    if isinstance(value, dict):
        return {str(name): _convert_setting(f"{key}.{name}", item) for name, item in value.items()}
    return str(value) if isinstance(value, str) else converted


def _merge_config_layers(*layers: Any) -> DictConfig:
    try:
        merged = OmegaConf.merge({}, *layers)
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"cannot merge the config file with the default settings: {error}") from None
    assert isinstance(merged, DictConfig)
    return merged


def _list_plugins(settings: DictConfig) -> list[str]:
    plugins = settings["plugin"] or []
    plugins = list(plugins) if isinstance(plugins, ListConfig | list) else [plugins]
    require(
        all(isinstance(plugin, str) for plugin in plugins), f"plugin must be a path or a list of paths, not {plugins}"
    )
    return plugins
