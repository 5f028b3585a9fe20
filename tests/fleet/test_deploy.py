import asyncio
import contextlib
import sqlite3

import pytest

from maitre.core.processes import identify
from tests.harness import until


def promotions(site):
    with contextlib.closing(sqlite3.connect(site.home / "fleet.db")) as db:
        return [commit for (commit,) in db.execute("SELECT passed FROM promotions")]


async def test_a_failed_gate_moves_nothing(site):
    assert (await site.deploy())["green"] == site.first
    daemon = site.start(label="systemd:worker.service")
    await daemon.row("green")
    site.commit()
    site.configure("echo 2 tests failed; exit 3")
    failed = await site.maitre("deploy", "--apply")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("2 tests failed\n")
    assert failed.stderr.endswith("failed with exit code 3. Green has not moved\n")
    await daemon.stays()
    assert (promotions(site), daemon.codes) == ([site.first], [])


async def test_two_deploys_at_once_make_one_promotion(site):
    site.configure("echo ran >> ../gates; until [ -e ../go ]; do sleep 0.05; done")
    both = [site.start("-m", "maitre", "deploy") for _ in range(2)]
    await until(lambda: "Waiting for another deploy" in site.output())
    (site.home / "go").touch()
    await until(lambda: [deploy.codes for deploy in both] == [[0], [0]])
    assert (promotions(site), (site.home / "gates").read_text()) == ([site.first], "ran\n")
    assert site.output().count("Green is now") == site.output().count("Green is already") == 1


@pytest.mark.parametrize(
    ("edited", "gate", "reason"),
    [
        ("release", "true", "has uncommitted changes (release)"),
        ("new file.py", "true", "has uncommitted changes (new file.py)"),
        (None, "echo >> release", "changed while the gate ran (release)"),
        (None, "git checkout -q HEAD~ && sleep 0.1 && git checkout -q -", "changed while the gate ran (HEAD)"),
    ],
)
async def test_only_a_committed_clean_revision_is_promoted(site, edited, gate, reason):
    site.commit()
    site.configure(gate)
    if edited:
        (site.repo / edited).write_text("edited")
    refused = await site.maitre("deploy", GIT_LITERAL_PATHSPECS="1")  # as some editors set it
    assert (refused.returncode, site.snapshot()["green"]) == (1, None)
    assert reason in refused.stderr


@pytest.mark.parametrize("mark", ["assume-unchanged", "skip-worktree"])
async def test_a_change_that_git_is_told_to_hide_cannot_pass_for_the_commit(site, mark):
    site.configure("grep -q mended release")
    site.git("update-index", f"--{mark}", "release")
    (site.repo / "release").write_text("mended")
    refused = await site.maitre("deploy")
    assert (f"release is marked {mark}" in refused.stderr, site.snapshot()["green"]) == (True, None)


async def test_a_sparse_checkout_and_a_removed_packages_bytecode_are_no_changes(site):
    site.git("sparse-checkout", "set", "--no-cone", "/release")
    assert not (site.repo / "daemon.py").exists()
    (site.repo / "removed/__pycache__").mkdir(parents=True)
    (site.repo / "removed/__pycache__/a.pyc").touch()
    assert (await site.deploy())["green"] == site.first


@pytest.mark.parametrize("ending", ["timeout", "signal"])
async def test_a_gate_that_is_cut_short_leaves_nothing_behind(site, ending):
    site.configure("sleep 600 & echo $! > ../child; wait", "gate_timeout = 1" if ending == "timeout" else "")
    deploy, child = site.start("-m", "maitre", "deploy"), site.home / "child"
    pid = int(await until(lambda: child.exists() and child.read_text()))
    if ending == "signal":
        deploy.process.terminate()
    await until(lambda: deploy.codes and not identify(pid))
    assert (deploy.codes, site.snapshot()["green"]) == ([1 if ending == "timeout" else 143], None)
    site.configure("mkdir __pycache__; touch __pycache__/a.pyc")
    assert (await site.maitre("deploy", GIT_DIR=str(site.home / "of-a-hook"))).stdout.startswith("Green is now")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("", "needs [deploy]"),
        ('[deploy]\nrepo = "repo"\ngate = "make test"', "deploy.gate: expected a command as a list"),
        ('[deploy]\nrepo = "bin"\ngate = ["true"]', "is not the top folder of a git checkout"),
        ('[deploy]\nrepo = "repo"\ngate = ["./no-such-gate"]', "cannot be run: No such file"),
    ],
)
async def test_a_bad_config_gets_one_line(site, config, reason):
    (site.home / "maitre.toml").write_text(config)
    refused = await site.maitre("deploy")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert reason in refused.stderr


async def test_apply_restarts_services_and_no_other_process(site):
    labels = ["systemd:a.service", "launchd:b", None, "runit", "systemd:c.service"]
    services = [site.start("repo/deaf.py", label=label) for label in labels]
    await asyncio.gather(*(service.row("unknown") for service in services))
    (site.home / "c.service.pid").write_text("0")
    second = site.commit()
    assert len((await site.deploy())["stale"]) == 5
    done = await site.deploy("--apply")
    assert {(row["pid"], row["commit"]) for row in done["restarted"]} == {(s.pid, second) for s in services[:2]}
    assert {row["pid"] for row in done["stale"]} == {service.pid for service in services[2:]}
    assert [service.codes for service in services] == [[-15], [-15], [], [], []]
    for reason in ("has no supervisor", "cannot restart it under runit", "not the main process of systemd:c.service"):
        assert reason in done["said"]


async def test_apply_stops_at_a_service_that_does_not_come_back(site):
    services = []
    for name in "ab":
        services.append(site.start("repo/deaf.py", label=f"systemd:{name}.service"))
        await services[-1].row("unknown")
    (site.repo / "deaf.py").write_text("import time\ntime.sleep(600)")
    site.commit()
    site.configure(deploy="restart_timeout = 0.5")
    failed = await site.maitre("deploy", "--apply")
    assert (failed.returncode, [service.codes for service in services]) == (1, [[-15], []])
    assert "systemd:a.service did not come back on green" in failed.stderr
