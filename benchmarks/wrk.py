"""Load a server with wrk."""

import json
import subprocess
from collections.abc import Mapping

from benchmarks.cores import OTHER_CORES
from devtools.processes import scratch_folder
from devtools.programs import program

CONNECTIONS = 64
SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body.json", "rb"):read("*a")

function done(summary)
  local e = summary.errors
  print(string.format('{"calls": %d, "microseconds": %d, "errors": %d}',
    summary.requests, summary.duration, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def calls_per_second(url: str, body: bytes, headers: Mapping[str, str], seconds: int, lua: str = "") -> float:
    """POST `body` for `seconds`; an error status or a socket error raises. `lua` extends the script."""
    command = [*OTHER_CORES, str(program("wrk")), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=60s"]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    with scratch_folder() as folder:
        (folder / "body.json").write_bytes(body)
        (folder / "load.lua").write_text(SCRIPT + lua)
        done = subprocess.run([*command, "-sload.lua", url], cwd=folder, capture_output=True, text=True)
    if done.returncode or done.stderr:  # wrk reports a mistake in the script, and carries on without it
        raise RuntimeError(f"wrk failed:\n{done.stdout}{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    if result["errors"]:
        raise RuntimeError(f"{result['errors']} calls to {url} failed:\n{done.stdout}")
    return float(result["calls"] / result["microseconds"] * 1e6)
