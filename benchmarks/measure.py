"""usage: measure.py RESULT.json COMMAND...

Runs COMMAND, and writes its CPU time and peak memory. It is a small process of its own because
Linux starts a child's peak at that of its parent.
"""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
    cost = {
        "status": os.waitstatus_to_exitcode(status),
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }
    Path(sys.argv[1]).write_text(json.dumps(cost))
