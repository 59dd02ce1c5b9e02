import signal
import sys
import time
from typing import NoReturn


def main() -> NoReturn:
    started = time.monotonic()
    # Imported here, so that Ctrl-C is quiet from the first moment.
    try:
        from fastweight._cli.app import run
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(run(sys.argv[1:], started))


if __name__ == "__main__":
    main()
