"""Installed outside the checkout, with only its declared dependencies, maitre serves a real call."""

import shutil
import subprocess
import sys

import openai
import pytest

from devtools import servers
from devtools.cache import CHECKOUT

pytestmark = pytest.mark.timeout(600)  # pip may have to download everything


def run(*command, cwd):
    env = servers.environment(without=("GIT_", "PYTHONPATH"))
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, CHECKOUT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of the files as they are now, so that uncommitted work is tested too."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy of the source is not a git checkout")
    repository = folder / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves_a_real_call(source, llama, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-compile", "-c", CHECKOUT / "constraints.txt", source(tmp_path), cwd=tmp_path)
    location = run(venv / "bin/python", "-c", "import maitre; print(maitre.__file__)", cwd=tmp_path)
    assert location.startswith(str(venv))

    with (
        servers.gateway(None, "--upstream", f"{llama.url}/v1", command=[venv / "bin/maitre"]) as gateway,
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="made-up", max_retries=0) as client,
    ):
        messages = [{"role": "user", "content": "Name three rivers."}]
        reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content
    assert reply.usage.completion_tokens == 8
