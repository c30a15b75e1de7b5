"""The `ort-mlx` command. Its modules are not an interface: use the command and `--json`."""

import argparse
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import version
from .._messages import model_label
from . import process
from .console import CommandError, one_line
from .run import become

EXTRA_MODULES = {"onnx", "matplotlib"}


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, such as batch=4")
    return name, int(size)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 1e-3")


def _parser() -> argparse.ArgumentParser:
    with_options = argparse.ArgumentParser(add_help=False)
    with_options.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a provider option, such as device=cpu or exclude=Conv; may be repeated",
    )
    common = argparse.ArgumentParser(add_help=False, parents=[with_options])
    common.add_argument("--json", action="store_true", help="print the report as JSON")
    with_model = argparse.ArgumentParser(add_help=False, parents=[common])
    with_model.add_argument(
        "model", type=Path, metavar="MODEL", help="an .onnx or .ort file, or an onnxruntime-genai folder"
    )
    with_model.add_argument(
        "--inputs", type=Path, metavar="FILE.npz", help="arrays by input name; any others are generated"
    )
    with_model.add_argument(
        "--dim",
        type=_dim,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="a symbolic size of the generated inputs, such as batch=4; may be repeated",
    )

    parser = argparse.ArgumentParser(
        prog="ort-mlx",
        description="Runs programs on MLX, and shows whether a model is right and fast there, and why.",
        epilog="Exit status: 0 on success, 1 for a difference or a failed self-test, 2 for an error. "
        "`run` keeps its program's.",
    )
    parser.add_argument("--version", action="version", version=f"ort-mlx {version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, parent: argparse.ArgumentParser, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, parents=[parent], help=summary, description=description)

    run = command("run", with_options, "run a Python program with MLX first in each of its sessions")
    run.usage = "%(prog)s [-h] [--option NAME=VALUE] (SCRIPT | -m MODULE) [ARGS]"
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script, and its arguments"
    )
    explain = command(
        "explain", with_model, "show partitions, refusals, rewrites, read-backs and the memory plan"
    )
    explain.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the buffers' lifetimes to a .png, .svg or .pdf file"
    )
    check = command(
        "check", with_model, "compare with the CPU provider, and find the first node that diverges"
    )
    check.add_argument(
        "--tolerance",
        type=_fraction,
        metavar="FRACTION",
        help="the relative error allowed (default: 1e-3, or 3e-2 with 16-bit floats)",
    )
    check.add_argument(
        "--allow-sensitive",
        action="store_true",
        help="exit with 0 if the outputs differ only through nodes that magnify rounding",
    )
    bench = command("bench", with_model, "measure times and memory beside every other provider installed")
    bench.add_argument(
        "--runs", type=_count, metavar="N", help="warm runs to time (default: 3 to 100, as fit in 3 seconds)"
    )
    profile = command("profile", with_model, "time each operator and node, beside the CPU provider")
    profile.add_argument("--runs", type=_count, metavar="N", help="warm runs of each node (default: 5)")
    profile.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the times to a .png, .svg or .pdf file"
    )
    command("doctor", common, "print versions and budgets, and test the device, for a bug report")
    return parser


def _report(arguments: argparse.Namespace) -> int:
    # Imported late, so that help is quick and works without the extra.
    command = importlib.import_module(f".{arguments.command}", __name__)
    if "model" in arguments:
        from .files import onnx_file

        arguments.label = model_label(arguments.model)
        arguments.model = onnx_file(arguments.model, arguments.scratch)
    report = command.run(arguments)
    print(json.dumps(report, indent=2, allow_nan=False) if arguments.json else command.render(report))
    sys.stdout.flush()
    if "error" in report:
        raise CommandError(report["error"])
    return 0 if report.get("ok", True) else 1


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            become(arguments)
        with tempfile.TemporaryDirectory(prefix="ort-mlx-") as scratch:
            arguments.scratch = Path(scratch)
            return process.interruptibly(lambda: _report(arguments))
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in EXTRA_MODULES:
            raise
        message = f"{package} is not installed; run: pip install 'ort-mlx[tools]'"
    except BrokenPipeError:
        # The reader has left, as `head` does. This keeps the flush at exit quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CommandError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
    except KeyboardInterrupt:
        # A run cannot be stopped, and an orderly exit would wait for it.
        process.kill_children()
        os._exit(130)
    print(f"ort-mlx: {one_line(message)}", file=sys.stderr)
    return 2
