import sys

from acmd.main import main

sys.exit(main())
