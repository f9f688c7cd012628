"""`python -m ptxwheel`."""

import sys

from ptxwheel.cli import main

if __name__ == "__main__":
    sys.exit(main())
