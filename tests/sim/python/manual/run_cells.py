"""usage: run_cells.py TESTS_FOLDER CELL...

Runs the cells in a new Jupyter kernel, and prints as JSON what a notebook shows below each.
"""

import json
import sys

sys.path.append(sys.argv[1])

from gpu.frameworks.scenarios.kernel import Kernel  # noqa: E402

kernel = Kernel()
print(json.dumps([kernel.show(cell, timeout_s=120) for cell in sys.argv[2:]]))
