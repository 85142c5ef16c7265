import sys

from jaxscm.cli import main

sys.exit(main())
