import sys

from nbmem.cli.main import main

sys.exit(main())
