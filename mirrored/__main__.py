"""`python -m mirrored`."""

import sys

from mirrored.commands import main

if __name__ == "__main__":
    sys.exit(main())
