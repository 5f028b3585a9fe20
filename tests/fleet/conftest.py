"""A real git repository with a daemon in it, and a stand-in for systemd and launchd that runs real processes."""

import asyncio
import json
import os
import plistlib
import subprocess
import sys
import threading

import pytest

from devtools.processes import stop
from devtools.servers import at_home
from maitre.core.home import Home
from maitre.fleet.registry import snapshot
from tests.harness import command, until

# It counts its safe points in a file, so that a test can wait until it has had the chance to leave.
DAEMON = """
import os, pathlib, time
import maitre
maitre.register_process("worker", version="1.2")
while True:
    maitre.exit_if_stale()
    with pathlib.Path(os.environ["MAITRE_HOME"], f"{os.getpid()}.looks").open("a") as looks:
        looks.write(".")
    time.sleep(0.1)
"""
DEAF = "import maitre, time\nmaitre.register_process('deaf')\ntime.sleep(600)"

# Both take the service's name last. Its state is in files named after it.
SYSTEMCTL = """#!/bin/sh
for name; do :; done
case "$*" in
"--user show --property=MainPID,Restart,"*" -- $name")
    cat "$MAITRE_HOME/$name.properties" && echo "MainPID=$(cat "$MAITRE_HOME/$name.pid")";;
"--user --no-ask-password restart -- $name") kill "$(cat "$MAITRE_HOME/$name.pid")";;
*) exit 2;;
esac
"""
LAUNCHCTL = """#!/bin/sh
for target; do :; done
file="$MAITRE_HOME/${target##*/}"
case "$*" in
"print gui/$(id -u)/"*)
    printf '%s = {\\n\\tpath = %s\\n\\tpid = %s\\n}\\n' "$target" "$file.plist" "$(cat "$file.pid")";;
"kickstart -k gui/$(id -u)/"*) kill "$(cat "$file.pid")";;
*) exit 2;;
esac
"""


class Service:
    """Starts a process, and with a label starts it again whenever it ends."""

    def __init__(self, site, arguments, label):
        self.codes, self.process = [], None
        self._site, self._arguments, self._label = site, arguments, label
        self._closing, self._turn = False, threading.Lock()
        self._start()
        self._thread = threading.Thread(target=self._keep)
        self._thread.start()

    @property
    def pid(self):
        return self.process.pid

    def _start(self):
        site = self._site
        env = at_home(site.home, **site.variables, **({"MAITRE_SUPERVISOR": self._label} if self._label else {}))
        with (site.home / "output").open("ab") as output:
            run = [sys.executable, *self._arguments]
            self.process = subprocess.Popen(run, cwd=site.home, env=env, stdout=output, stderr=output)
        if self._label:
            (site.home / f"{self._label.rpartition(':')[2]}.pid").write_text(str(self.pid))

    def _keep(self):
        while True:
            self.codes.append(self.process.wait())
            with self._turn:
                if self._closing or not self._label:
                    return
                self._start()

    def close(self):
        with self._turn:
            self._closing = True
        stop(self.process)
        self._thread.join()

    async def row(self, state):
        """Its row in the fleet, once it is in that state."""
        return await until(
            lambda: next((row for row in self._site.rows() if (row["pid"], row["state"]) == (self.pid, state)), None)
        )

    async def stays(self):
        """Wait through three more of the daemon's safe points, in which it must not leave."""
        looks, ended = self._site.home / f"{self.pid}.looks", len(self.codes)
        await until(looks.exists)
        seen = looks.stat().st_size
        await until(lambda: looks.stat().st_size >= seen + 3 or len(self.codes) > ended)
        assert self.codes[ended:] == []


class Site:
    def __init__(self, home):
        self.home, self.repo, self.services = home, home / "repo", []
        self.variables = {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "GIT_CONFIG_GLOBAL": os.devnull}
        (home / "bin").mkdir()
        for name, script in (("systemctl", SYSTEMCTL), ("launchctl", LAUNCHCTL)):
            (home / "bin" / name).write_text(script)
            (home / "bin" / name).chmod(0o700)
        self.repo.mkdir()
        self.git("init", "-q")
        (self.repo / "daemon.py").write_text(DAEMON)
        (self.repo / "deaf.py").write_text(DEAF)
        self.first = self.commit()
        self.configure()

    def git(self, *arguments):
        run = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | self.variables
        return subprocess.run(run, cwd=self.repo, env=env, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self):
        (self.repo / "release").write_text(os.urandom(8).hex())
        self.git("add", "-A")
        self.git("commit", "-qm", "Change the release")
        return self.git("rev-parse", "HEAD")

    def configure(self, gate="true", deploy="", rest=""):
        words = json.dumps(["sh", "-c", gate])
        (self.home / "maitre.toml").write_text(f'{rest}\n[deploy]\nrepo = "repo"\ngate = {words}\n{deploy}\n')

    def start(self, *arguments, label=None, restarts=True):
        """`restarts` is only what the supervisor says of itself."""
        if label:
            name = label.rpartition(":")[2]
            (self.home / f"{name}.properties").write_text(f"Restart={'on-failure' if restarts else 'no'}\n")
            (self.home / f"{name}.plist").write_bytes(plistlib.dumps({"KeepAlive": {"SuccessfulExit": not restarts}}))
        self.services.append(service := Service(self, arguments or ["repo/daemon.py"], label))
        return service

    async def maitre(self, *arguments, **variables):
        return await command(self.home, *arguments, **self.variables | variables)

    async def deploy(self, *arguments):
        done = await self.maitre("deploy", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) | {"said": done.stderr}

    def snapshot(self):
        return snapshot(Home(self.home / "maitre.toml", self.home))

    def rows(self):
        return self.snapshot()["processes"]

    def output(self):
        return (self.home / "output").read_text()


@pytest.fixture
async def site(home):
    site = Site(home)
    yield site
    for service in site.services:
        await asyncio.to_thread(service.close)
    assert not site.services or "Traceback" not in site.output()
