"""llama.cpp, Ollama and maitre itself, each on a free loopback port and in a scratch folder."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from devtools.model import model_file
from devtools.processes import LOG_NAME, Start, answers, free_port, running, scratch_folder, spawned
from devtools.programs import program

MODEL_NAME = "tiny"
MAITRE = (sys.executable, "-m", "maitre")


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    process: subprocess.Popen[bytes]
    home: Path  # its scratch folder; a gateway's MAITRE_HOME

    def output(self) -> str:
        """What it has printed so far."""
        return (self.home / LOG_NAME).read_text(errors="replace")


def environment(without: str | tuple[str, ...], **settings: str) -> dict[str, str]:
    """Our environment plus `settings`, less the developer's own variables that start with `without`."""
    return {name: value for name, value in os.environ.items() if not name.startswith(without)} | settings


def at_home(home: Path, **settings: str) -> dict[str, str]:
    """The environment of a maitre that sees nothing of the developer's own config, keys or pi."""
    without: tuple[str, ...] = (
        "MAITRE_",
        "PI_",
        "OPENAI_",
        "ANTHROPIC_",
        "OLLAMA_",
        "GEMINI_",
        "OPENROUTER_",
        "GROQ_",
        "DEEPSEEK_",
    )
    without += ("PYTHONDONTWRITEBYTECODE",)  # an installed copy has its bytecode
    return environment(without, **{"MAITRE_HOME": str(home), "PI_CODING_AGENT_DIR": str(home)} | settings)


@contextmanager
def llama_server(*flags: str, layers: int | None = 3) -> Iterator[Server]:
    """A llama.cpp serving the model `tiny`. `layers=None` is the whole model."""
    command: list[str | Path] = [program("llama-server"), "-m", model_file(layers), "--alias", MODEL_NAME]
    port = free_port()
    command += ["--offline", "--host", "127.0.0.1", "--port", str(port), *flags]
    with (
        scratch_folder() as home,
        running(command, home, lambda: answers(port, "/health"), environment("LLAMA_")) as process,
    ):
        yield Server(f"http://127.0.0.1:{port}", process, home)


@contextmanager
def ollama(layers: int | None = 3, *, debug: bool = False) -> Iterator[Server]:
    """An Ollama that has the model `tiny`, and does not use the cloud."""
    binary, model = program("ollama"), model_file(layers)
    port = free_port()
    with scratch_folder() as home:
        env = environment("OLLAMA_", HOME=str(home), OLLAMA_HOST=f"127.0.0.1:{port}", OLLAMA_NO_CLOUD="1")
        env["OLLAMA_DEBUG"] = str(int(debug))
        with running([binary, "serve"], home, lambda: answers(port, "/api/version"), env) as process:
            (home / "Modelfile").write_text(f'FROM "{model}"\n')
            created = subprocess.run([binary, "create", MODEL_NAME], cwd=home, env=env, capture_output=True)
            if created.returncode:
                raise RuntimeError(f"ollama create failed:\n{created.stderr.decode(errors='replace')}")
            yield Server(f"http://127.0.0.1:{port}", process, home)


@contextmanager
def gateway(
    config_text: str | None = None,
    *args: str,
    command: Sequence[str | Path] = MAITRE,
    port: int = 0,
    prepare: Callable[[Path], None] | None = None,
    start: Start = spawned,
) -> Iterator[Server]:
    """`maitre serve ARGS`, with `config_text` as its maitre.toml. `command` is how to run maitre."""
    with scratch_folder() as home:
        if config_text is not None:
            (home / "maitre.toml").write_text(config_text)
        if prepare:
            prepare(home)
        with gateway_at(home, *args, command=command, port=port, start=start) as server:
            yield server


@contextmanager
def gateway_at(
    home: Path, *args: str, command: Sequence[str | Path] = MAITRE, port: int = 0, start: Start = spawned
) -> Iterator[Server]:
    serve = [*command, "serve", "--listen", f"127.0.0.1:{port}", *args]
    announcement = home / "gateway.json"
    announcement.unlink(missing_ok=True)  # a gateway that was killed leaves it
    with running(serve, home, announcement.exists, at_home(home), start) as process:
        yield Server(json.loads(announcement.read_text())["url"], process, home)
