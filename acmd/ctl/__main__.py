import sys

from acmd.ctl.main import main

sys.exit(main())
