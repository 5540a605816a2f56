"""`datacopy.sh`: copying files and folders to and from a volume."""

import argparse
import os
import subprocess

from skerry.client import volume_copy
from skerry.formats.ksubrc import ksubrc_path, load_ksubrc
from skerry.frontends.argparse_program import complete_if_asked
from skerry.frontends.terminal import connect, note, run_command, warn
from skerry.model.errors import BadInput, SkerryError
from skerry.model.quantities import format_memory
from skerry.model.wording import count


def main() -> None:
    run_command("datacopy.sh", _copy)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="datacopy.sh",
        description="Copy a file or a folder to or from a volume.",
        epilog="example: datacopy.sh -u -l input.dat -r inputs/one.dat -p data",
    )
    add, direction = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    direction("-u", "--upload", action="store_true", help="copy to the volume (the default)")
    direction("-d", "--download", action="store_true", help="copy from the volume")
    add("-l", "--local", required=True, metavar="PATH", help="the path on this machine")
    add("-r", "--remote", required=True, metavar="PATH", help="the path inside the volume")
    add("-p", "--pvc", required=True, metavar="VOLUME", help="a volume, or a claim")
    add("-n", "--namespace", help="the claim's (default: that of ~/.ksubrc)")
    add("-o", "--openshell", action="store_true", help="open a shell in the volume afterwards")
    unneeded = parser.add_argument_group(
        "accepted for existing scripts", "These set up a helper job, and Skerry needs none."
    ).add_argument
    unneeded("-q", "--queue")
    unneeded("-m", "--mount", metavar="PATH")
    unneeded("-k", "--keep", action="store_true")
    return parser


def _copy() -> int:
    parser = _parser()
    complete_if_asked(parser, {"--local": "file", "--pvc": "volume"})
    options = parser.parse_args()
    if not (options.local and options.remote):
        raise BadInput("-l and -r each need a path; `-r .` is the whole volume")
    if options.keep:
        warn(["--keep is not acted on: there is no helper job to keep"])
    if (api := connect()).is_remote:
        raise SkerryError(
            "this copies on the server's own machine; from here, use scp or rsync with the path "
            "that `skerry volume list` shows"
        )
    namespace = options.namespace or load_ksubrc(ksubrc_path()).namespace
    volume, local = (
        api.use_volume(options.pvc, namespace)["path"],
        os.path.expanduser(options.local),
    )
    inside = f"{options.pvc}:{options.remote}"
    if options.download:
        copied, route = volume_copy.download(volume, options.remote, local), f"{inside} to {local}"
    else:
        copied, route = volume_copy.upload(local, volume, options.remote), f"{local} to {inside}"
    warn(f"skipped {path}: it is not a file, a folder or a link" for path in copied.skipped)
    if not options.download and os.stat(volume).st_uid not in (0, os.getuid()):
        warn([f"the copies are yours, so the owner of {options.pvc} may be unable to change them"])
    print(f"copy finished: {count(copied.files, 'file')}, {format_memory(copied.size)}, {route}")
    if options.openshell:
        note(f"opening a shell in {volume}; type exit to leave it")
        subprocess.run([os.environ.get("SHELL") or "/bin/sh"], cwd=volume)
    return 1 if copied.skipped else 0
