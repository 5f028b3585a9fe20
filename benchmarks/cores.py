"""Command prefixes that give the proxy one core to itself, and the rest to the load and the upstream."""

import os
import shutil
import sys

PROXY_CORE: list[str] = []
OTHER_CORES: list[str] = []

if sys.platform == "linux" and shutil.which("taskset"):
    *others, last = map(str, sorted(os.sched_getaffinity(0)))
    if others:
        PROXY_CORE = ["taskset", "-c", last]
        OTHER_CORES = ["taskset", "-c", ",".join(others)]
