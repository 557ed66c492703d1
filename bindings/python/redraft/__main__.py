"""The `redraft` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler only notes the signal, for Python code that would not run until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
