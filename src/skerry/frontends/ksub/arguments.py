"""ksub's command line. argparse, because importing click would triple the time ksub takes."""

import argparse

from skerry import __version__
from skerry.frontends.argparse_program import complete_if_asked

_USAGE = """ksub [--dependency TYPE:JOB] [-n NAMESPACE] [-w] [--] SCRIPT [ARGUMENT ...]
       ksub -G|-Gw|-Ga JOB [--output=wide|describe]
       ksub -L [-f] JOB|TASK
       ksub -Q|-Qa [QUEUE]
       ksub -T JOB
       ksub --config [SETTING ...]"""
_EXAMPLES = """examples:
  job=$(ksub simulate.sh)
  ksub --dependency Success:$job -- report.sh
  ksub -Gw $job
  ksub -L $job
  ksub -Qa default
  ksub -T $job
  ksub --config --set-clustername lab"""

CONFIG_OPTIONS = (
    "create_default",
    "set_project_id",
    "set_clustername",
    "set_namespace",
    "add_volume",
    "volume_source",
    "params",
    "remove_volume",
)
# The modes that each option belongs to. Anywhere else it would be ignored, so it is refused.
_MODES_OF = {
    "w": ("submit", "G", "T"),
    "a": ("G", "Q"),
    "f": ("L",),
    "output": ("G", "Q"),
    "dependency": ("submit",),
    "namespace": ("submit", "G", "L", "Q", "T"),
    **dict.fromkeys(CONFIG_OPTIONS, ("config",)),
}
_OPERANDS = {"submit": "a script", "G": "a job", "L": "a job or a task", "T": "a job"}
_TAB_VALUES = {"--dependency": "dependency", "--set-clustername": "cluster"}
_TAB_OPERANDS = {"": "file", "-G": "job", "-L": "job", "-T": "job", "-Q": "queue", "--config": ""}


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    complete_if_asked(parser, _TAB_VALUES, _TAB_OPERANDS)
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.operands += argv[split + 1 :]
    options.mode = options.mode or "submit"
    mode = "a script" if options.mode == "submit" else _flag(options.mode)
    for name, modes in _MODES_OF.items():
        if getattr(options, name) == "":  # Most likely a shell variable that was never set.
            parser.error(f"{_flag(name)} is empty")
        if getattr(options, name) and options.mode not in modes:
            parser.error(f"{_flag(name)} does not go with {mode}")
    if options.mode in _OPERANDS and not options.operands:
        parser.error(f"name {_OPERANDS[options.mode]}")
    most = {"config": 0, "Q": 1}.get(options.mode)
    if most is not None and len(options.operands) > most:
        parser.error(f"unexpected argument {options.operands[most]!r}")
    return options


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ksub",
        usage=_USAGE,
        description="Submit scripts with #KB keywords as jobs, and look after them.",
        epilog=_EXAMPLES,
        allow_abbrev=False,
        # Left to find the width itself, argparse imports shutil and its compressors.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100),
    )
    add, modes = parser.add_argument, parser.add_mutually_exclusive_group()
    add("operands", nargs="*", help=argparse.SUPPRESS)
    for flag, help_text in (
        ("-G", "show a job"),
        ("-L", "print the log of a task, or of each task of a job"),
        ("-Q", "list your jobs in a queue"),
        ("-T", "terminate a job"),
        ("--config", "show or change ~/.ksubrc"),
    ):
        const = flag.lstrip("-")
        modes.add_argument(flag, dest="mode", action="store_const", const=const, help=help_text)
    add("-w", action="store_true", help="wait for the job; exit with 1 unless it succeeds")
    add("-a", action="store_true", help="with -G, list the job's tasks; with -Q, everyone's jobs")
    add("-f", action="store_true", help="with -L, follow the log")
    add("-n", "--namespace", help="default: the script's, or else that of ~/.ksubrc")
    add(
        "-o",
        "--output",
        type=str.lower,
        choices=("wide", "describe", "json"),
        help="with -G or -Q, say more",
    )
    add("--json", dest="output", action="store_const", const="json", help="--output=json")
    add("--dependency", action="append", metavar="TYPE:JOB", help="Success, Failed or Finished")
    add("--version", action="version", version=f"ksub (Skerry) {__version__}")
    setting = parser.add_argument_group("settings, with --config").add_argument
    setting("--create-default", action="store_true", help="start afresh, keeping ~/.ksubrc.bak")
    setting("--set-project-id", metavar="ID", help="kept, but not used")
    setting("--set-clustername", metavar="NAME", help="where jobs go; local is this machine")
    setting("--set-namespace", metavar="NAME", help="for jobs that name none")
    setting("--add-volume", metavar="ALIAS", help="define a name for #KB Mount")
    setting("--volume-source", metavar="PersistentVolumeClaim", help="there is no other")
    setting("--params", action="append", metavar="KEY:VALUE", help="claimName and readOnly")
    setting("--remove-volume", metavar="ALIAS", help="forget such a name")
    return parser
