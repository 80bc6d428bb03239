"""Filters, orders and renames the methods, tasks and modes of a report."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from lit_srm.envs.dmc.mode_names import MODE_GROUPS, find_base_name
from lit_srm.errors import match_name, require
from lit_srm.reports.section import Section

OTHER_METHODS = "*"


@dataclass
class Selection:
    """The items to show, in order. An empty field selects everything.

    Attributes:
        methods: A display name, or None, by method label. `OTHER_METHODS` stands for those that are not listed.
        modes: Labels, or names of mode groups.
    """

    methods: dict[str, str | None] = field(default_factory=dict)
    tasks: list[str] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)


def parse_methods(entries: Iterable[str]) -> dict[str, str | None]:
    """Parse entries of the form `LABEL` or `LABEL=NAME`. An `=` inside a label's brackets is no separator."""
    methods: dict[str, str | None] = {}
    for entry in entries:
        label, *name = (part.strip() for part in re.split(r"=(?![^\[]*\])", entry, maxsplit=1))
        require(label not in methods, f"methods lists {label!r} twice")
        methods[label] = name[0] if name else None
    return methods


def split_list(text: str) -> list[str]:
    """Split at each comma that is outside brackets and parentheses."""
    return [item.strip() for item in re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+", text) if item.strip()]


def _select_modes(requested: list[str], available: list[str]) -> list[str]:
    """Return the `available` labels that `requested` names. A mode's name selects it on every set of files."""
    labels_by_name: dict[str, list[str]] = {}
    for label in available:
        base_name = "+".join(find_base_name(component) or component for component in label.split("+"))
        groups = [group for group, members in MODE_GROUPS.items() if base_name in members]
        for name in {label, base_name, *groups}:
            labels_by_name.setdefault(name, []).append(label)
    names = [match_name("mode", name, labels_by_name) for name in requested]
    return list(dict.fromkeys(label for name in names for label in labels_by_name[name]))


def apply_selection(sections: list[Section], selection: Selection, curve_names: Collection[str] = ()) -> list[Section]:
    """Return the non-empty `sections` under `selection`, which may also rename the published curves `curve_names`."""
    labels = list(dict.fromkeys(label for section in sections for label in section.runs))
    names = {
        label if label in (*labels, OTHER_METHODS) else match_name("method", label, [*labels, *curve_names]): name
        for label, name in (selection.methods or {OTHER_METHODS: None}).items()
    }
    all_tasks = sorted({task for section in sections for task in section.tasks})
    tasks = list(dict.fromkeys(match_name("task", task, all_tasks) for task in selection.tasks)) or all_tasks
    modes = _select_modes(selection.modes, [mode for section in sections for mode in section.modes])

    selected_sections = []
    for section in sections:
        section_modes = modes or section.modes
        other_labels = [label for label in section.runs if label not in names]
        runs = {}
        for method in (method for label in names for method in (other_labels if label == OTHER_METHODS else [label])):
            scored_tasks = [
                task for task in tasks if any(section.get_evaluated_runs(method, task, mode) for mode in section_modes)
            ]
            if scored_tasks:
                runs[method] = {task: section.runs[method][task] for task in scored_tasks}
        if not runs:
            continue
        selected = replace(
            section,
            runs=runs,
            names={label: " ".join(name.split()) for label, name in names.items() if name},
            selected_tasks=[task for task in tasks if any(task in method_tasks for method_tasks in runs.values())],
            selected_modes=[mode for mode in section_modes if section.select_runs(runs, tasks, [mode])],
        )
        ((name, count),) = Counter(map(selected.get_name, [*runs, *curve_names])).most_common(1)
        require(count == 1, f"{count} methods of the section {section.title} are named {name!r}; rename one")
        selected_sections.append(selected)
    require(bool(selected_sections), "no run has a score for the selected methods, tasks and modes")
    return selected_sections


def match_method(name: str, sections: list[Section]) -> str:
    """Return the label of the method with the label or display name `name`."""
    labels = {key: label for section in sections for label in section.runs for key in (section.get_name(label), label)}
    return labels[match_name("method", name, labels)]
