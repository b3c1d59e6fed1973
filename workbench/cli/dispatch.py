"""Choose a command's module by name, importing only that one."""

import argparse
import importlib
from collections.abc import Mapping, Sequence

from workbench.arguments import UsageError


def dispatch(program: str, package: str, commands: Mapping[str, str], argv: Sequence[str]) -> int:
    """Run the module of `package` that `argv[0]` names.

    A command has `add_arguments(parser)` and `run(arguments) -> int`. A group of commands has
    `COMMANDS`, and the `PACKAGE` that holds them.
    """
    chooser = argparse.ArgumentParser(prog=program)
    choices = chooser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in commands.items():
        choices.add_parser(name, help=summary)
    name = chooser.parse_args(argv[:1]).command
    module = importlib.import_module(f"{package}.{name}")
    if hasattr(module, "COMMANDS"):
        return dispatch(f"{program} {name}", module.PACKAGE, module.COMMANDS, argv[1:])

    parser = argparse.ArgumentParser(
        prog=f"{program} {name}", description=module.__doc__, allow_abbrev=False
    )
    module.add_arguments(parser)
    try:
        return int(module.run(parser.parse_args(argv[1:])))
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
