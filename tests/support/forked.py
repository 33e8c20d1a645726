"""Runs a command in a process of its own, forked from one that has already imported it.

The imports take most of a command's second, and the tests run hundreds of commands.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from controller.cli.main import main

_COMMANDS = ("status", "explain", "plan", "models", "rollout")
_STREAMS = ("stdin", "stdout", "stderr")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([f"controller.cli.commands.{name}" for name in _COMMANDS])


def run_command(arguments, stdin, environment, timeout):
    with tempfile.TemporaryDirectory() as folder:
        given, *written = files = [Path(folder, name) for name in _STREAMS]
        given.write_text(stdin)
        process = _context.Process(target=_child, args=(arguments, environment, files))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            process.join()
            raise TimeoutError(f"{arguments} took over {timeout} s")
        return CompletedProcess(arguments, process.exitcode, *map(Path.read_text, written))


def _child(arguments, environment, files):
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = files[0].open()
    for number in (1, 2):
        os.dup2(os.open(files[number], os.O_WRONLY | os.O_CREAT), number)
    main(arguments, prog_name="launcher-populator")
