import sys

from ampc.cli import main

sys.exit(main())
