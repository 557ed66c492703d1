"""What the tests of the package share."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "fixtures"
STORY = "Tell a story about Ada the fox in the forest."
OPENING = "Ada the fox lived in the forest."
# A reply that runs for seconds, until the context is full.
ENDLESS = {"ignore_eos": True, "draft": 0, "cache": False}
CPU = {"backend": "cpu", "threads": 1}
# Only a deadlock takes this long.
DEADLINE = 60


def eventually(condition, within=DEADLINE):
    end = time.monotonic() + within
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def script(code):
    """The command that runs `code` in a new interpreter, with this module's names."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\nimport redraft\nfrom support import *\n"
    return [sys.executable, "-u", "-c", start + textwrap.dedent(code)]


def run(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **settings)


def random_model(name, folder):
    run(sys.executable, FIXTURES / "make/seeded.py", name, folder, check=True)
    return folder
