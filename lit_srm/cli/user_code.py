"""The flags and messages with which commands load the user's code."""

import argparse
import logging
from collections.abc import Sequence

from lit_srm.config.user_modules import load_plugins_and_modules
from lit_srm.errors import require
from lit_srm.registry import import_class


def report_unloaded(code_names: Sequence[str]) -> None:
    if code_names:
        logging.getLogger(__name__).warning(
            "this command executes no code that only a file specifies, so it has not loaded or validated %s. "
            "To load that code, also pass it in a flag, such as --plugin or --aug.",
            ", ".join(code_names),
        )


def add_user_code_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", help="a Python file or module that registers your components; repeatable"
    )
    parser.add_argument(
        "--encoder", action="append", metavar="CLASS_PATH", help="import this encoder class, which a policy uses"
    )


def import_user_code(plugins: list[str] | None, class_paths: list[str] | None) -> None:
    load_plugins_and_modules(plugins or [])
    for class_path in class_paths or ():
        require(
            "." in class_path,
            f"--encoder takes a class path to import, not {class_path!r}; a stored policy specifies its encoder",
        )
        import_class(class_path)
