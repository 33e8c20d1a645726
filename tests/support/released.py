"""Running the code of another commit with this interpreter and its libraries."""

import compileall
import subprocess
import sys

from tests.support.reference import ROOT

RELEASES = "5f8efc0", "95f7526", "3bd66e9"
PACKAGES = ("cache", "controller")

# An installed copy or PYTHONPATH could otherwise stand in for the tree, with no sign of it.
_RUN_FROM_TREE = """
import runpy, sys
sys.path[0] = tree = sys.argv.pop(1)
import cache, controller
for package in (cache, controller):
    if package.__path__ != [tree + "/" + package.__name__]:
        sys.exit(package.__name__ + " does not come from " + tree)
runpy.run_module("controller", run_name="__main__")
"""


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, timeout=60)


def has_commit(commit):
    """A shallow clone or a source archive may not."""
    if not (ROOT / ".git").exists():
        return False
    return _git("cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}").returncode == 0


def unpack(commit, folder):
    archive = _git("archive", "--end-of-options", commit, *PACKAGES)
    assert archive.returncode == 0, archive.stderr.decode()
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True, timeout=60)
    return folder


def compile_tree(tree):
    for package in PACKAGES:
        compileall.compile_dir(tree / package, quiet=1)


def program_in(tree):
    """The command line of the program in a source tree. Compiled now, so no run pays for that."""
    compile_tree(tree)
    return (sys.executable, "-c", _RUN_FROM_TREE, str(tree))
