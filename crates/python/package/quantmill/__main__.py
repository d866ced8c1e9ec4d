"""The `quantmill` command."""

import signal
import sys

from . import _native
from ._loading import nvrtc_roots


def main() -> None:
    # The command handles Ctrl-C itself. Python's handler would only note it for later.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["quantmill", *sys.argv[1:]], nvrtc_roots()))


if __name__ == "__main__":
    main()
