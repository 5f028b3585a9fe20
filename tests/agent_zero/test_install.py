import subprocess
import sys

import pytest

from tests.harness import command


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "plugins").mkdir()
    for name in ("agent.py", "helpers/plugins.py"):
        (tmp_path / name).touch()
    return tmp_path


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_install_can_be_repeated_and_undone_and_keeps_settings(home, checkout):
    before, plugin = files_in(checkout), checkout / "usr/plugins/maitre"
    assert (await command(home, "install", "agent-zero", checkout)).returncode == 0
    (plugin / "config.json").write_text("{}")
    first = files_in(checkout)
    assert "usr/plugins/maitre/plugin.yaml" in first

    assert (await command(home, "install", "agent-zero", checkout / "usr")).returncode == 0
    assert files_in(checkout) == first

    assert "Removed" in (await command(home, "install", "agent-zero", checkout, "--undo")).stdout
    assert files_in(checkout) == before | {"usr/plugins/maitre/config.json": b"{}"}
    assert "not installed" in (await command(home, "install", "agent-zero", checkout, "--undo")).stdout


@pytest.mark.parametrize("name", ["helpers", "missing", "agent.py"])
async def test_another_folder_is_refused(home, checkout, name):
    before = files_in(checkout)
    result = await command(home, "install", "agent-zero", checkout / name)
    assert result.returncode == 1
    assert "is neither an Agent Zero" in result.stderr
    assert files_in(checkout) == before


async def test_the_copied_policy_needs_only_the_standard_library(home, checkout):
    await command(home, "install", "agent-zero", checkout)
    copied = [name.removesuffix(".py").replace("/", ".") for name in files_in(checkout) if "/_maitre/" in name]
    assert "usr.plugins.maitre._maitre.client.policy" in copied
    code = f"import {', '.join(copied)}, usr.plugins.maitre.settings"
    subprocess.run([sys.executable, "-E", "-S", "-c", code], cwd=checkout, check=True)  # -S: no site-packages
    for path in checkout.rglob("*.py"):
        assert not [line for line in path.read_text().splitlines() if "from maitre" in line or "import maitre " in line]
