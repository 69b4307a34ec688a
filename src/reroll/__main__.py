import sys

from reroll.cli import main

sys.exit(main())
