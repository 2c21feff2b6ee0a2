"""Makes contenders of the GPU benchmark fail. A test has each of the benchmark's workers import this as it starts."""

import json
import os
import signal
import time

from benchmarks import contenders

FAULTS = json.loads(os.environ["PLANTED_FAULTS"])  # by "contender, layer"
make = contenders.make


def make_faulty(name, case, *arguments):
    match FAULTS.get(f"{'ours' if name in ('gat_sparse', 'triton') else name}, {case.layer}"):
        case "raise":
            raise RuntimeError("planted")
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            time.sleep(1000)
    return make(name, case, *arguments)


contenders.make = make_faulty
