import sys

from torchtpu._commands import main

sys.exit(main())
