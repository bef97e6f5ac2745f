"""`python -m rowax` is the `rowax` command."""

import sys

from rowax._cli import main

if __name__ == "__main__":
    sys.exit(main())
