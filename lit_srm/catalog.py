"""Loads the YAML files under conf/ by name. Does not import torch, so an unknown name is reported immediately."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from lit_srm.config_yaml import load_untyped
from lit_srm.errors import UserError, match_name, require

_PACKAGE_DIRECTORY = Path(__file__).parent
# conf/ is inside the package in a wheel, and next to it in a checkout.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "conf" if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parent / "conf"
)
GYMNASIUM_PREFIX = "gym:"
_MAX_FILE_CHARACTERS = 1_000_000


def read_yaml(path: Path) -> Any:
    with path.open(encoding="utf-8-sig") as file:
        return OmegaConf.load(file)


def read_user_yaml(path: Path) -> dict[str, Any]:
    """Read a config or study file. Unquoted scalars stay strings, which a setting's type converts like a flag."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        require(len(text) <= _MAX_FILE_CHARACTERS, f"{path} is beyond the limit of {_MAX_FILE_CHARACTERS:,} characters")
        settings = load_untyped(text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from None
    except yaml.YAMLError as error:
        cause = str(error).replace('in "<unicode string>", ', "at ")
        # These characters look like spaces, and the parser's message does not name them.
        if match := re.search(r"(?m)(^ *|:)[\t\xa0]", text):
            name = "a tab" if match[0].endswith("\t") else "a no-break space"
            cause += f"; line {len(text[: match.end()].splitlines())} has {name}, which must be a space"
        raise UserError(f"{path} is not valid YAML: {cause}") from None
    require(isinstance(settings, dict) and len(settings) > 0, f"{path} must contain `key: value` settings")
    return settings


def list_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def read_description(group: str, name: str) -> str:
    """Return the first sentence of the comment on a file's first line, or an empty string."""
    text = (CONFIG_DIRECTORY / group / f"{name}.yaml").read_text(encoding="utf-8")
    return match[1] if (match := re.match(r"(?m)# (.*?)(\. |\.?$)", text)) else ""


def _read_entry(group: str, name: str) -> tuple[DictConfig, list[str]]:
    """Return one file without its `extends`, and the names that `extends` lists."""
    entry = read_yaml(CONFIG_DIRECTORY / group / f"{name}.yaml")
    extends = entry.pop("extends", [])
    return entry, [extends] if isinstance(extends, str) else list(extends)


@functools.cache
def _list_preset_lineage(preset: str) -> tuple[str, ...]:
    """Return the presets that `preset` extends, the most general first, and then `preset`."""
    parent_names = _read_entry("preset", preset)[1] if preset in list_names("preset") else []
    return (*(name for parent_name in parent_names for name in _list_preset_lineage(parent_name)), preset)


def load_entry(group: str, name: str, preset: str | None = None) -> DictConfig:
    """Load one file, merged over the files that it `extends`, with its sections for `preset` and its parents."""
    entry, parent_names = _read_entry(group, name)
    parents = [load_entry(group, parent_name, preset) for parent_name in parent_names]
    preset_sections = []
    if preset and (sections := entry.pop("presets", None)):
        preset_sections = [sections.get(preset_name, {}) for preset_name in _list_preset_lineage(preset)]
    merged = OmegaConf.merge(*parents, entry, *preset_sections)
    assert isinstance(merged, DictConfig)
    return merged


@functools.cache
def load_tasks() -> dict[str, dict[str, int]]:
    """Return the environment settings of each `domain-task`: those of the domain, with the task's overrides."""
    settings: dict[str, dict[str, int]] = {}
    for domain, details in read_yaml(CONFIG_DIRECTORY / "suite.yaml").items():
        task_names, overrides = details.pop("tasks"), details.pop("overrides", {})
        settings |= {f"{domain}-{task}": {**details, **overrides.get(task, {})} for task in task_names}
    return settings


def match_task(name: str) -> str:
    """Return the suite's spelling of `name`. A Gymnasium task is case-sensitive, and only its syntax is checked."""
    if name.lower().startswith(GYMNASIUM_PREFIX):
        split_gymnasium_task(name)
        return GYMNASIUM_PREFIX + name[len(GYMNASIUM_PREFIX) :]
    require(
        not re.search(r"-v\d+$", name), f"unknown task {name!r}; a Gymnasium ID is written {GYMNASIUM_PREFIX}{name}"
    )
    return match_name("task", name, load_tasks())


def split_gymnasium_task(task: str) -> tuple[str | None, str]:
    """Return the module and the ID of `gym:module:ID`. The module of `gym:ID` is None."""
    match = re.fullmatch(r"(?:(\w[\w.]*):)?([\w./-]+)", task[len(GYMNASIUM_PREFIX) :])
    if match is None:
        raise UserError(f"a Gymnasium task must be gym:ID or gym:module:ID, not {task!r}")
    return match[1], match[2]


def get_task_module(task: str) -> str | None:
    """Return the module of a task `gym:module:ID`, and None for any other task."""
    return split_gymnasium_task(task)[0] if task.startswith(GYMNASIUM_PREFIX) else None


def load_task_entry(task: str, preset: str) -> DictConfig:
    """Return the settings of `task` under `preset` from conf/task, which are empty for a task without a file."""
    return load_entry("task", task, preset) if task in list_names("task") else OmegaConf.create()


def load_task_defaults(task: str) -> dict[str, dict[str, Any]]:
    """Return the config sections that `task` sets. Its file in conf/task, if any, takes precedence."""
    if task.startswith(GYMNASIUM_PREFIX):
        return {"env": {"action_repeat": 1}, "evaluation": {"modes": "train"}}
    return {"env": load_tasks()[task]}
