"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from mirrored.commands import devices, doctor, scaling
from mirrored.models import load_model
from mirrored.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        return options.pop("action")(**options)
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"mirrored: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mirrored", description="Inspect and share this machine's GPUs.")
    parser.add_argument("--version", action="version", version=f"mirrored {__version__}")
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser
    add("devices", help="list the cards, their links and who holds them").set_defaults(action=devices.show)

    checks = add("doctor", help="check the installation, copies between cards, and training")
    checks.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write a report there, or else print it")
    checks.set_defaults(action=doctor.check)

    summary = add("summary", help="print the layers of a saved model")
    summary.add_argument("file")
    summary.set_defaults(action=_summarize)

    scale = add("scaling", help="show whether more GPUs would train a saved model faster")
    scale.add_argument("file")
    scale.add_argument("--batch-size", type=int, required=True, metavar="B", help="of the whole batch")
    scale.add_argument("--devices", nargs="+", metavar="DEVICE", help="where to measure (default: every GPU)")
    scale.add_argument("--machine", metavar="NAME", help="project onto a machine such as 4xpcie4, or nodes: 2x8xnvlink")
    scale.add_argument("--plot", metavar="PATH", help="also draw the speed-up there")
    scale.set_defaults(action=scaling.report)

    run = add("run", help="wait for free GPUs, then run a command on them")
    run.add_argument("--gpus", type=int, default=1, metavar="N", help="how many (default: 1)")
    run.add_argument("--timeout", type=float, metavar="SECONDS", help="give up after waiting this long")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    run.set_defaults(action=devices.run)
    return parser


def _summarize(file: str) -> int:
    load_model(file, compile=False).summary()
    return 0
