"""`lit-srm list`. Does not import torch, unless a plugin does."""

import functools
import inspect
from collections.abc import Callable

from lit_srm import catalog
from lit_srm.cli.options import CommandParser
from lit_srm.config.user_modules import load_plugins_and_modules
from lit_srm.errors import match_name
from lit_srm.registry import REGISTRIES
from lit_srm.runs.csv_io import format_text_table


def _describe_group(group: str) -> dict[str, str]:
    """Return the description of each file in `conf/<group>`, and of each class that a plugin has registered."""
    descriptions = {name: catalog.read_description(group, name) for name in catalog.list_names(group)}
    for name, cls in REGISTRIES[group].registered.items() if group in REGISTRIES else ():
        # Unlike `inspect.getdoc`, this does not fall back to the docstring of a base class.
        descriptions[name] = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0].removesuffix(".")
    return descriptions


def _describe_tasks() -> dict[str, str]:
    descriptions = {}
    for task, settings in catalog.load_tasks().items():
        descriptions[task] = ", ".join(["dm_control", *(f"env.{key}={value}" for key, value in settings.items())])
    descriptions |= {catalog.GYMNASIUM_PREFIX + name: text for name, text in _describe_group("environment").items()}
    return descriptions | {
        "gym:ID": "A Gymnasium environment; gym:MODULE:ID first imports the module that registers it"
    }


def _describe_modes() -> dict[str, str]:
    from lit_srm.envs.dmc.mode_names import describe_modes

    return describe_modes()


# For each kind: the usage that selects a member, and the function that describes the members.
KINDS: dict[str, tuple[str, Callable[[], dict[str, str]]]] = {
    "algorithms": ("--algo", functools.partial(_describe_group, "algo")),
    "extensions": ("--extensions", functools.partial(_describe_group, "extension")),
    "augmentations": ("--aug", functools.partial(_describe_group, "aug")),
    "encoders": ("--encoder", functools.partial(_describe_group, "encoder")),
    "presets": ("--preset", functools.partial(_describe_group, "preset")),
    "tasks": ("--task", _describe_tasks),
    "modes": ("--evaluation.modes, or evaluate --modes", _describe_modes),
    "studies": ("sweep NAME", functools.partial(_describe_group, "study")),
}


def _match_kind(name: str) -> str:
    """Return the kind that `name` abbreviates, in the singular or the plural, such as `algo`, `augs` or `study`."""
    matches = [kind for kind in KINDS if kind.startswith(name.lower().rstrip("sy"))]
    return matches[0] if len(matches) == 1 else match_name("kind", name, KINDS)


def main(arguments: list[str]) -> None:
    parser = CommandParser("list", "List the names that other commands accept, with a description of each.")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(KINDS)}; default: all")
    parser.add_argument("--plugin", action="append", default=[], help="also list this file's components; repeatable")
    options = parser.parse_intermixed_args(arguments)
    kinds = list(map(_match_kind, options.kinds or KINDS))
    if options.plugin:
        load_plugins_and_modules(options.plugin)
    sections = []
    for kind in kinds:
        usage, describe_members = KINDS[kind]
        table = format_text_table((f"  {name}", description) for name, description in describe_members().items())
        sections.append(f"{kind} ({usage})\n{table}")
    print(*sections, sep="\n\n")
