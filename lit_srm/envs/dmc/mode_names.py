"""The grammar of mode names and score labels. Nothing here reads a file."""

import itertools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from lit_srm.envs.dmc.assets import ASSET_SETS
from lit_srm.errors import match_name, normalize_name, require

# "roll" and "shift" rotate the camera about its position, and "orbit" moves it.
Change = Literal["color", "background", "roll", "shift", "orbit"]

BUILTIN_MODES = tuple(f"builtin_{name}" for name in ASSET_SETS)
GEOMETRIC_MODES = tuple(f"{kind}_{level}" for kind in ("rotate", "shift", "rotate_shift") for level in ("easy", "hard"))
DMCGB2_MODES = tuple(
    f"dmcgb2_{name}" for name in (*GEOMETRIC_MODES, *ASSET_SETS, "color_video_easy", "color_video_hard")
)
DIRECTORY_MODES = ("folder_easy", "folder_hard")
_PARTIAL_MODES = tuple(f"{name}_partial" for name in (*ASSET_SETS, *DMCGB2_MODES) if "video" in name)
# Every mode that takes no path, except those of the Distracting Control Suite.
MODE_NAMES = ("train", *ASSET_SETS, *BUILTIN_MODES, *GEOMETRIC_MODES, *DMCGB2_MODES, *_PARTIAL_MODES)


class DistractionLevel(NamedTuple):
    """`clip_count` is None for the whole list. `tick_period` is in simulator frames, and None if static."""

    intensity: float
    clip_count: int | None
    tick_period: int | None


class DistractingSpec(NamedTuple):
    """A mode of the Distracting Control Suite. `clip_source` is a DAVIS split, "builtin", or None for no background."""

    level: DistractionLevel
    has_camera: bool
    has_color: bool
    clip_source: Literal["train", "val", "builtin"] | None


_INTENSITY_CLIP_COUNTS = {0.025: 2, 0.05: 2, 0.1: 4, 0.15: 6, 0.2: 8, 0.3: None, 0.4: None, 0.5: None}
_DISTRACTION_LEVELS = {
    **{str(intensity): DistractionLevel(intensity, count, 2) for intensity, count in _INTENSITY_CLIP_COUNTS.items()},
    **{
        f"{difficulty}_{motion}": DistractionLevel(intensity, _INTENSITY_CLIP_COUNTS[intensity], tick_period)
        for motion, tick_period in (("static", None), ("dynamic", 1))
        for difficulty, intensity in (("easy", 0.1), ("medium", 0.2), ("hard", 0.3))
    },
}
_DISTRACTING_TEMPLATES: dict[str, tuple[bool, bool, Literal["train", "val", "builtin"] | None]] = {
    "distracting_{}": (True, True, "train"),
    "distracting_{}_val": (True, True, "val"),
    "builtin_distracting_{}": (True, True, "builtin"),
    "distracting_camera_{}": (True, False, None),
    "distracting_color_{}": (False, True, None),
    "distracting_background_{}": (False, False, "train"),
    "distracting_background_{}_val": (False, False, "val"),
    "builtin_distracting_background_{}": (False, False, "builtin"),
}
DISTRACTING_MODES = {
    template.format(level_name): DistractingSpec(level, *components)
    for template, components in _DISTRACTING_TEMPLATES.items()
    for level_name, level in _DISTRACTION_LEVELS.items()
}
MODE_GROUPS = {
    "official": ASSET_SETS,
    "builtin": BUILTIN_MODES,
    "geometric": GEOMETRIC_MODES,
    "dmcgb2": DMCGB2_MODES,
    **{
        group: tuple(f"{group}_{intensity}" for intensity in _INTENSITY_CLIP_COUNTS)
        for group in ("distracting", "builtin_distracting")
    },
}
_ALL_MODES = (*MODE_NAMES, *DISTRACTING_MODES, *DIRECTORY_MODES)
_NORMALIZED_NAMES = frozenset(map(normalize_name, (*_ALL_MODES, *MODE_GROUPS)))
_NAMES_WITH_PATH = frozenset(
    (
        *DIRECTORY_MODES,
        "distracting",
        *(n for n, spec in DISTRACTING_MODES.items() if spec.clip_source in ("train", "val")),
    )
)
MODE_HELP = (
    f"Modes: {', '.join(MODE_NAMES)}, folder_easy:PATH, folder_hard:PATH, distracting_LEVEL[_val]:PATH, "
    "builtin_distracting_LEVEL, distracting_camera_LEVEL, distracting_color_LEVEL, "
    "distracting_background_LEVEL[_val]:PATH, builtin_distracting_background_LEVEL. "
    f"Levels: {', '.join(_DISTRACTION_LEVELS)}. "
    f"Groups: {', '.join(group + ':PATH' * (group in _NAMES_WITH_PATH) for group in MODE_GROUPS)}. "
    "A+B applies both modes."
)
_NAME_KEYWORDS: dict[str, Change] = {
    "color": "color",
    "video": "background",
    "folder": "background",
    "rotate": "roll",
    "shift": "shift",
}


def describe_modes() -> dict[str, str]:
    """Return a phrase for each family of modes, and for each group. `*` stands for `easy` or `hard`."""
    return {
        "train": "dm_control's appearance",
        "color_*": "DMC-GB: one of 100 palettes for floor, sky and body",
        "video_*": "DMC-GB: a video replaces the sky (easy), or sky and floor (hard)",
        "builtin_color_*": "generated palettes with DMC-GB's distribution; needs no files",
        "builtin_video_*": "generated moving backgrounds; needs no files",
        "rotate_*": "the camera rolls by up to 90° or 180°",
        "shift_*": "the camera pans and tilts",
        "rotate_shift_*": "a roll and a shift, paired at random",
        **{
            f"dmcgb2_{kind}_*": f"DMC-GB2: {description}"
            for kind, description in {
                "rotate": "one of 100 camera rolls",
                "shift": "one of 100 camera pans and tilts",
                "rotate_shift": "a roll and its shift",
                "color": "one of 100 palettes",
                "video": "a video on a screen behind the agent; hard also hides the floor",
                "color_video": "a palette and a video on the screen",
            }.items()
        },
        "NAME_partial": "a video mode of DMC-GB or DMC-GB2 with only the videos that are present",
        "folder_*:PATH": "your videos, images or frame directories, shown as in video_*",
        "distracting_LEVEL:PATH": "Distracting Control Suite: camera, colors and DAVIS 2017's training clips",
        "distracting_LEVEL_val:PATH": "the same with DAVIS 2017's validation clips",
        "builtin_distracting_LEVEL": "the same with generated clips; needs no files",
        "distracting_camera_LEVEL": "the suite's camera alone",
        "distracting_color_LEVEL": "the suite's colors alone",
        "distracting_background_LEVEL[_val]:PATH": "the suite's background alone",
        "builtin_distracting_background_LEVEL": "the suite's background alone, with generated clips",
        "LEVEL": f"{', '.join(map(str, _INTENSITY_CLIP_COUNTS))}, or {{easy,medium,hard}}_{{static,dynamic}}",
        "A+B": "both modes at once, such as color_hard+rotate_easy",
        "official": "group: color_* and video_*",
        "builtin": "group: builtin_color_* and builtin_video_*",
        "geometric": "group: rotate_*, shift_* and rotate_shift_*",
        "dmcgb2": "group: the 12 modes of DMC-GB2",
        "distracting:PATH": "group: distracting_LEVEL:PATH at the eight numeric levels",
        "builtin_distracting": "group: builtin_distracting_LEVEL at the eight numeric levels",
    }


def split_components(mode: str) -> list[str]:
    """Split a composed name or label at `+`. Within a path, `+` separates only if a mode's name follows it."""
    components: list[str] = []
    for part in mode.split("+"):
        if components and ":" in components[-1] and normalize_name(part.partition(":")[0]) not in _NORMALIZED_NAMES:
            components[-1] += f"+{part}"
        else:
            components.append(part)
    return components


def find_base_name(component: str) -> str | None:
    """Return the mode's name without a path or a label's suffixes, or None if `component` names no mode."""
    matches = (name for name in _ALL_MODES if re.match(rf"{re.escape(name)}($|[_:])", component))
    return max(matches, key=len, default=None)


def _list_base_names(mode: str) -> list[str]:
    return list(filter(None, map(find_base_name, split_components(mode))))


def list_changes(mode: str) -> frozenset[Change]:
    """Return what a normalized name or a label changes. Suffixes such as `+adapt` are ignored."""
    changes: set[Change] = set()
    for name in _list_base_names(mode):
        if (spec := DISTRACTING_MODES.get(name)) is None:
            changes.update(change for keyword, change in _NAME_KEYWORDS.items() if keyword in name)
            continue
        if spec.has_camera:
            changes.update(("orbit", "roll"))
        if spec.has_color:
            changes.add("color")
        if spec.clip_source:
            changes.add("background")
    return frozenset(changes)


def changes_colors(mode: str) -> bool:
    """Return whether a normalized name or a label recolors or replaces any surface, and not only moves the camera."""
    return bool(list_changes(mode) & {"color", "background"})


def overlaps_training_mode(test_mode: str, training_mode: str) -> bool:
    """Return whether training under `training_mode` included a kind of change that `test_mode` applies.

    Either may be a normalized name or a label. Kinds are compared, and not sets of files, because levels of one kind
    are nested and two labels may refer to the same files.
    """
    return bool(list_changes(test_mode) & list_changes(training_mode))


def get_label_sort_key(label: str) -> tuple[list[int], str]:
    """Order labels as the documentation lists the modes, with intensities ascending and unknown labels last."""
    return [_ALL_MODES.index(name) for name in _list_base_names(label)] or [len(_ALL_MODES)], label


def _parse_component(component: str) -> str:
    kind, _, path = component.strip().partition(":")
    name = match_name("mode", kind, (*_ALL_MODES, *MODE_GROUPS))
    if name not in _NAMES_WITH_PATH:
        require(not path, f"invalid mode {component!r}: {name} takes no PATH")
        return name
    require(bool(path), f"invalid mode {component!r}: it needs a directory, as in {name}:PATH")
    return f"{name}:{path}"


def _uses_chroma_key(component: str) -> bool:
    return "background" in list_changes(component) and not component.startswith(
        ("dmcgb2_", "distracting_", "builtin_distracting_")
    )


def _validate_composition(components: list[str]) -> None:
    for component in components:
        require(
            component.partition(":")[0] not in (*MODE_GROUPS, "train"),
            f"{component} cannot be composed with +: only single modes other than train can",
        )
    for first, second in itertools.permutations(components, 2):
        shared_changes = sorted(list_changes(first) & list_changes(second))
        require(not shared_changes, f"{first} conflicts with {second}: both set the {' and '.join(shared_changes)}")
        require(
            not (_uses_chroma_key(first) and "color" in list_changes(second)),
            f"{first} conflicts with {second}: its chroma key would erase whatever {second} colors green; "
            "the dmcgb2_video and distracting_background modes use no chroma key",
        )


def parse_mode_names(modes: str | Iterable[str]) -> list[str]:
    """Return the normalized names in a list or a comma-separated string, with groups expanded."""
    names: list[str] = []
    for token in filter(str.strip, modes.split(",") if isinstance(modes, str) else modes):
        components = split_components(token)
        require(all(map(str.strip, components)), f"invalid mode {token!r}: + needs a mode on each side")
        components = sorted(map(_parse_component, components))
        if len(components) > 1:
            _validate_composition(components)
            names.append("+".join(components))
        else:
            name, separator, path = components[0].partition(":")
            names += [member + separator + path for member in MODE_GROUPS.get(name, [name])]
    require(bool(names), "modes must contain at least one mode, such as train")
    return list(dict.fromkeys(names))


def prepend_train_mode(modes: str | Iterable[str]) -> list[str]:
    return parse_mode_names(["train", *parse_mode_names(modes)])
