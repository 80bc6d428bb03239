"""`lit-srm preview`."""

import shlex
from pathlib import Path

from lit_srm.analysis.preview_file import require_replaceable_preview
from lit_srm.cli.options import CommandParser, parse_path
from lit_srm.cli.user_code import report_unloaded
from lit_srm.config.inspection import TrustedCode
from lit_srm.config.layers import load_layered_config
from lit_srm.errors import require


def main(arguments: list[str]) -> None:
    parser = CommandParser(
        "preview",
        description="Plot real frames before and after an augmentation.",
        epilog="--aug, --algo, --task, --preset, --seed, --config and every setting work as they do for `lit-srm fit`.",
    )
    parser.add_argument("--out", type=parse_path, default=Path("runs/preview.png"), help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=6, help="columns in the image; default: %(default)s")
    options, config_arguments = parser.parse_known_args(arguments)
    require(2 <= options.samples <= 64, f"--samples must be between 2 and 64, not {options.samples}")
    require(
        options.out.suffix.lower() in (".png", ".pdf", ".svg", ".jpg"),
        f"--out must end in .png, .pdf, .svg or .jpg, not {options.out.name!r}",
    )
    require_replaceable_preview(options.out)
    layers = load_layered_config(config_arguments, TrustedCode(config_arguments))
    flags = [f"--{key} {shlex.quote(value)}" for key, value in layers.list_unloaded_selectors()]
    require(
        not (layers.unloaded.terms or layers.unloaded.list_classes()),
        f"preview does not execute code that only a config file specifies; add {' '.join(flags)}",
    )
    report_unloaded(layers.unloaded.plugins)
    has_mode = "mode" in layers.user_env_keys or any(flag.startswith("--env.mode") for flag in layers.overrides)
    require(
        has_mode or bool(layers.strong_augmentation.stages or layers.extensions),
        "specify an augmentation to preview, such as --aug srm, or a training mode, such as --env.mode=rotate_easy",
    )
    # Import torch only after the arguments are validated.
    from lit_srm.config.parser import parse_config
    from lit_srm.training.memory_estimate import report_allocation_failure, validate_memory
    from lit_srm.training.preview import write_preview

    config = parse_config(layers)
    validate_memory(config)
    with report_allocation_failure():
        write_preview(config, options.samples, options.out)
    print(options.out)
