"""Runs the speed benchmarks and prints one table. Unknown options are passed to each group."""

import argparse
import subprocess
import sys
from typing import NamedTuple

from benchmarks.harness import HEADER


class Group(NamedTuple):
    """The arguments of `python -m benchmarks.NAME`, for a full run and for `--short`."""

    full: str
    short: str


GROUPS = {
    "models": Group("", "--logs posters furniture --repeats 3"),
    "serving": Group("", "--logs posters --seconds 1 --repeats 3"),
    "scenarios": Group("--logs posters outdoor", "--logs posters --seconds 1 --repeats 3"),
    "latency": Group("--logs outdoor", "--logs posters"),
    "interfaces": Group("", "--sizes small"),
    "pgbouncer": Group("", "--seconds 1 --repeats 1"),
    "startup": Group("--logs outdoor", "--logs posters --repeats 3"),
    "ingest": Group("", "--logs furniture --scale 0.3 --repeats 1"),
    "sweeps": Group("", "--logs posters --repeats 1"),
    "operations": Group("--logs outdoor", "--logs posters"),
    "scaling": Group("", "--scale 0.03"),
    "first_model": Group("", "--repeats 1"),
    "feeds": Group("", "--scale 0.1"),
    "catalogue": Group("", "--scale 0.1"),
    "storage": Group("", "--scale 0.03"),
}


def run_group(name: str, arguments: list[str]) -> bool:
    """Runs a group in a new process, for a clean heap, and returns whether it succeeded."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.rstrip() != HEADER:
                print(line, end="", flush=True)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--short", action="store_true", help="small logs and few repeats")
    parser.add_argument("--data", metavar="DIRECTORY", help="real logs, named NAME.csv.gz")
    options, extra_arguments = parser.parse_known_args()
    extra_arguments += ["--data", options.data] if options.data else []
    print(HEADER, flush=True)
    failed = []
    for name in options.groups:
        arguments = GROUPS[name].short if options.short else GROUPS[name].full
        if not run_group(name, [*arguments.split(), *extra_arguments]):
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed groups: {', '.join(failed)}")


if __name__ == "__main__":
    main()
