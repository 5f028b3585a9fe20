"""Find a program on PATH, or install conda-forge's build of it into the cache."""

import shutil
import subprocess
import sys
from pathlib import Path

from devtools import Unavailable
from devtools.cache import cached

# program: (conda-forge's package, how to get it by hand)
SOURCES = {
    "llama-server": ("llama.cpp=*=cpu*", "`brew install llama.cpp`"),
    "ollama": ("ollama=*=cpu*", "`brew install ollama`"),
    "initdb": ("postgresql", "`apt install postgresql` or `brew install postgresql`"),
    "nginx": ("nginx", "`apt install nginx` or `brew install nginx`"),
    "wrk": ("wrk", "`apt install wrk` or `brew install wrk`"),
    "node": ("nodejs>=22.19,<23", "Node 22.19 or newer"),
}
INSTALLERS = ("micromamba", "mamba", "conda")


def program(name: str) -> Path:
    """Return the path of one of the programs in `SOURCES`."""
    # Debian keeps nginx in /usr/sbin, which is only on root's PATH.
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return Path(found)
    return cached(name, lambda prefix: install(name, prefix)) / "bin" / name


def install(name: str, prefix: Path) -> None:
    package, by_hand = SOURCES[name]
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if installer is None:
        raise Unavailable(f"{name} is not on PATH: install it ({by_hand}), or install micromamba to fetch it.")
    print(f"Installing {name} from conda-forge into {prefix}, once...", file=sys.stderr)
    command = [installer, "create", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge", package]
    log = prefix.with_name(f"{name}.log")
    with log.open("wb") as output:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
    if done.returncode:
        raise Unavailable(f"Could not get {name} from conda-forge (see {log}): install it ({by_hand}).")
