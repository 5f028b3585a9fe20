"""Real pi, and the TypeScript compiler, installed into the cache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from devtools import Unavailable
from devtools.cache import cached
from devtools.programs import install

_PI = "1.10.0"
_PACKAGES = (f"@earendil-works/pi-coding-agent@{_PI}", "typescript@7.1.2", "@types/node@22.20.8")
_LEAST_NODE = (22, 19)


def node_modules() -> Path:
    """The folder that has pi and the compiler. `pi` and `tsc` are in its `.bin`."""
    return cached(f"pi-{_PI}", _install) / "node_modules"


def search_path() -> str:
    """A PATH on which `node` is new enough for pi."""
    path = os.environ.get("PATH", os.defpath)
    if shutil.which("node") and shutil.which("npm"):
        version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
        if tuple(map(int, re.findall(r"\d+", version))) >= _LEAST_NODE:
            return path
    return f"{cached('node', lambda prefix: install('node', prefix)) / 'bin'}{os.pathsep}{path}"


def _install(folder: Path) -> None:
    environment = os.environ | {"PATH": search_path()}
    print(f"Installing pi {_PI} into {folder}, once...", file=sys.stderr)
    command = ["npm", "install", "--prefix", str(folder), "--ignore-scripts", "--no-audit", "--no-fund", *_PACKAGES]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"Could not install pi with npm: {done.stderr.strip()[-500:]}")
