import sys

from lit_srm.cli.main import main

sys.exit(main())
