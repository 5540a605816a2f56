"""Tab for the programs that use argparse. click does the completing, and is imported only then."""

import argparse
import os
from collections.abc import Mapping

from skerry.frontends.terminal import completion_variable


def complete_if_asked(
    parser: argparse.ArgumentParser,
    values: Mapping[str, str],
    operands: Mapping[str, str] | None = None,
) -> None:
    """Exits if it was. Both mappings give subjects of completing.py, by flag.

    `values` are for the flag's own value. `operands` are for the operands once the flag is given,
    or under "" if none of them is.
    """
    if (variable := completion_variable(parser.prog)) not in os.environ:
        return
    import click

    from skerry.frontends import completing

    def option(action: argparse.Action) -> click.Option:
        flag = action.option_strings[-1]
        made = click.Option(
            [*action.option_strings, _name(flag)],
            is_flag=action.nargs == 0,
            type=click.Choice([*action.choices]) if action.choices else None,
            help=action.help,
        )
        if flag in values:
            completing.attach(made, values[flag])
        return made

    def subject_of_operands(context: click.Context) -> str:
        subjects = operands or {}
        given = (flag for flag in subjects if context.params.get(_name(flag)) is True)
        return subjects.get(next(given, ""), "")

    rest = click.Argument(["operands"], nargs=-1)
    completing.attach(rest, subject_of_operands)
    options = [option(action) for action in parser._actions if action.option_strings]
    command = click.Command(parser.prog, params=[*options, rest], add_help_option=False)
    command.main(prog_name=parser.prog, complete_var=variable)


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_").lower()
