"""`ort-mlx run`: becomes the program, so its signals, streams and exit status are its own."""

import argparse
import os
import sys
from typing import NoReturn

from .. import enable
from .._switch import ledger
from .console import CommandError, failing_as


def become(arguments: argparse.Namespace) -> NoReturn:
    if arguments.module is not None:
        words = ["-m", *arguments.module, *arguments.program]
        if len(words) == 1:
            raise CommandError("-m needs a module's name")
    else:
        words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
        if not words:
            raise CommandError("run needs a script, or -m and a module")
    with failing_as("bad option"):
        enable(dict(arguments.option))
    ledger.begin()
    os.execv(sys.executable, [sys.executable, *words])
