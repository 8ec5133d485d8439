"""The ``convoke`` command, which is part of the library."""

import os
import signal
import sys
from ctypes import c_int

from ._library import check, library


def main() -> int:
    # Python's handler would never get to run, and `convoke run` would pass on what it ignores.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    line, status = b"\0".join(map(os.fsencode, ["convoke", *sys.argv[1:]])), c_int()
    check(library.convokeMain(line, len(line), status))
    return status.value


if __name__ == "__main__":
    sys.exit(main())
