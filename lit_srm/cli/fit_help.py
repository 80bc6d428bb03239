"""The short and the long form of `lit-srm fit --help`. The short form does not import torch."""

import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from lit_srm import catalog
from lit_srm.config.inspection import split_flags
from lit_srm.config.layers import LayeredConfig, load_layered_config, report_config_errors
from lit_srm.config_yaml import PlainScalar, convert_scalars
from lit_srm.errors import match_name
from lit_srm.runs.csv_io import format_text_table
from lit_srm.runs.directory import flatten_config

_LINE_WIDTH = 110
_USAGE = "usage: lit-srm fit [--KEY VALUE ...]"
_COMMON_SETTINGS = {
    "algo": "{algo}",
    "aug": "{aug}; a+b chains, a|b chooses",
    "extensions": "methods to add to any algorithm, such as robust or curl+soda",
    "encoder": "{encoder}",
    "preset": "{preset}; sets the sizes, budget and evaluation",
    "task": "a dm_control task as domain-task, or gym:ID",
    "seed": "the run's seed",
    "frames": "the budget in simulator frames, such as 500k or 1M",
    "model.learning_rate": "Adam's learning rate; also --lr",
    "model.discount": "γ per agent step; also --gamma",
    "data.batch_size": "transitions per update",
    "data.replay_steps": "the replay buffer's capacity; null keeps all; also --buffer_size",
    "evaluation.modes": "the test modes, comma-separated",
    "trainer.devices": "the number of GPUs, or of CPU processes",
    "run": "the run's directory; null selects one under runs/",
}
# The defaults that classes declare, whose modules import torch. A test compares them with a parsed config.
_CLASS_DEFAULTS = {"seed": 0, "model.learning_rate": 0.001, "data.replay_steps": None, "run": None}
_FOOTER = """
  lit-srm list                  describe every algorithm, augmentation, task, test mode and preset
  lit-srm fit --help SECTION    every setting of model, data, env, evaluation, checkpoint, speed, trainer or all
  lit-srm fit --aug srm --help  the settings and their values with these options, here also augment.srm.*"""


def _resolve_values(defaults: Mapping[str, Any], layers: LayeredConfig) -> dict[str, Any]:
    """Return the value of each key of `defaults`. A required setting may be missing, so nothing is parsed."""
    flags = {"seed_everything" if key == "seed" else key: text for key, text, _ in split_flags(layers.overrides)}
    values = {**defaults, **dict(flatten_config(layers.settings)), **flags}
    # `${seed}` refers to Lightning's key, as in the parser.
    config = OmegaConf.create({"seed": "${seed_everything}"}, flags={"allow_objects": True})
    with report_config_errors():
        for key in defaults:
            value = values[key]
            OmegaConf.update(config, key, convert_scalars(PlainScalar(value)) if isinstance(value, str) else value)
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    return dict(flatten_config(resolved))


def _format_rows(rows: list[tuple[str, str]]) -> str:
    width = _LINE_WIDTH - min(40, max(len(flag) for flag, _ in rows))
    return format_text_table(
        ("" if index else f"  {flag}", line)
        for flag, text in rows
        for index, line in enumerate(textwrap.wrap(text, width, break_on_hyphens=False) or [""])
    )


def _format_flag(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    return f"--{key.replace('seed_everything', 'seed')}={text}"


def format_short_help() -> str:
    values = _resolve_values(dict.fromkeys(_COMMON_SETTINGS) | _CLASS_DEFAULTS, load_layered_config([]))
    names = {}
    for group in ("algo", "aug", "encoder", "preset"):
        members = (re.sub(r"^(mechanism|srm)-.*", r"\1-*", name) for name in catalog.list_names(group))
        names[group] = ", ".join(dict.fromkeys(members))
    rows = [(_format_flag(key, values[key]), text.format(**names)) for key, text in _COMMON_SETTINGS.items()]
    rows += [
        ("--config FILE", "a YAML file of settings; repeatable"),
        ("--plugin FILE", "a Python file that registers your classes; repeatable"),
        ("--print_config", "print all resolved settings, and exit"),
    ]
    description = "Train an agent, or resume the run with these settings. The values shown are the defaults."
    return f"{_USAGE}\n{description}\n\n{_format_rows(rows)}\n{_FOOTER}"


def format_long_help(layers: LayeredConfig, section: str) -> str:
    """Describe the settings in `section`, with their values. An empty `section` selects all except Lightning's."""
    from lit_srm.config.parser import build_parsers

    actions = {action.dest: action for action in build_parsers(layers)[1].list_settings()}
    values = _resolve_values({key: action.default for key, action in actions.items()}, layers)
    sections: dict[str, list[tuple[str, str]]] = {}
    for key, action in actions.items():
        text = (action.help or "").replace("%%", "%").replace("``", "`")
        if key.startswith("trainer."):
            # Lightning's docstrings have several paragraphs, and state defaults that lit_srm changes.
            text = re.split(r"(?<=\.)\s|Default:", text)[0]
        sections.setdefault(key.rpartition(".")[0], []).append((_format_flag(key, values.get(key, {})), text))
    if section:
        prefixes = {"all", *filter(None, sections), *(name.partition(".")[0] for name in sections if name)}
        section = match_name("section", section, sorted(prefixes))
    blocks = [
        f"{name or 'general'}\n{_format_rows(rows)}"
        for name, rows in sections.items()
        if section == "all" or (f"{name}.".startswith(f"{section}.") if section else name != "trainer")
    ]
    footer = [] if section else ["`--help trainer` lists the options of Lightning's Trainer."]
    return "\n\n".join([f"{_USAGE}\nThe values shown are those that this command would use.", *blocks, *footer])
