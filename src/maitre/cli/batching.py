"""One run of `maitre batch`: which rows are left to do, and doing them.

A batch is known by its output's path, and a row by its fingerprint.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from maitre.cli.follow import ENDED, Follower, Job, Link, estimate, refusal_of, set_budget
from maitre.cli.journal import Journal
from maitre.cli.meter import Meter
from maitre.cli.output import begin, warn
from maitre.cli.results import write_results
from maitre.cli.samples import Samples, Settings
from maitre.core.errors import MaitreError
from maitre.core.money import parse_usd, usd_text


def check_output(output: Path | None, inputs: Sequence[Path | None], *, needed: bool) -> Path | None:
    """Its real path."""
    if output is None and needed:
        raise MaitreError("Say where the answers go, as in -o answers.csv")
    if output is None:
        return None
    real = Path(os.path.realpath(output))
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise MaitreError(f"-o {output} must be a file, so that the batch can be resumed")
    if not real.parent.is_dir():
        raise MaitreError(f"-o {output}: there is no folder {real.parent}")
    for written in (real, _journal_of(real)):
        if written.exists() and any(given and written.samefile(given) for given in inputs):
            raise MaitreError(f"-o {output} would overwrite the input; name another file")
    return real


class Batch:
    def __init__(
        self,
        file: Path,
        output: Path | None,
        samples: Samples,
        settings: Settings,
        *,
        dry_run: bool,
        **labels: str | None,
    ) -> None:
        self._file, self._output, self._samples = file, output or file, samples
        stem = re.sub(r"[^\w.-]", "_", self._output.stem, flags=re.ASCII)[:40]
        self._name = f"batch:{stem}-{_digest(bytes(self._output))[:8]}"
        run = begin(self._name, project=self._name, **labels)
        self._link, self._labels = Link(run), run.labels
        # With other labels a row is another job, or its retry would keep the old ones.
        prefix = _digest([self._name, *map(run.labels.get, ("priority", "role", "batch", "dedup"))])[:12]
        self._jobs = {row: job | {"key": f"{prefix}:{row}"} for row, job in _fingerprinted(samples, settings)}
        self._lines = {row: sample.line for row, sample in zip(self._jobs, samples.each, strict=True)}
        path = _journal_of(self._output)
        self._journal = Journal(path if output and (path.exists() or not dry_run) else None)
        self._under_way: dict[str, str] = {}  # job ids by row, from an earlier run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()

    def plan(self) -> dict[str, Any]:
        """Collect what earlier runs left at the gateway, and price the rest."""
        rows = {entry.id: row for row, entry in self._journal.entries.items() if entry.status == "pending"}
        for job in self._link.about("get", rows):
            if job["status"] in (*ENDED, "missing"):
                self._journal.add(rows[job["id"]], job)
            else:
                self._under_way[rows[job["id"]]] = job["id"]
        left = [row for row in self._jobs if self._status(row) != "done"]
        fresh = [row for row in left if row not in self._under_way]
        cost = estimate(self._link, map(self._jobs.__getitem__, fresh))
        for key, why in cost.refused.items():
            raise MaitreError(f"{self._file}: line {self._lines[_row_of(key)]}: {why}")
        return {
            "rows": len(self._samples.sheet.rows),
            "empty": len(self._samples.sheet.rows) - len(self._jobs),
            "done": len(self._jobs) - len(left),
            "under_way": len(left) - len(fresh),
            "to_run": len(fresh),
            "models": cost.models,
            "likely_usd": None if cost.unpriced else usd_text(cost.likely),
            "worst_usd": None if cost.unpriced else usd_text(cost.worst),
            "unpriced": cost.unpriced,
            "caller": self._labels["caller"],
        }

    def run(self, cap: int | None, *, detach: bool) -> dict[str, Any]:
        if strays := [id for row, id in self._under_way.items() if row not in self._jobs]:
            warn(f"Cancelling {len(strays):,} jobs of an earlier run, whose rows are no longer asked for")
            list(self._link.about("cancel", reversed(strays), running=False))
        budget = self._budget(cap)
        done = [self._journal.entries[row] for row in self._jobs if self._status(row) == "done"]
        meter = Meter(len(self._jobs), len(done), sum(entry.usd for entry in done))
        follower = Follower(self._link, meter, lambda key, job: self._journal.add(_row_of(key), job))
        failed = {job["key"] for row, job in self._jobs.items() if self._status(row) in ("failed", "rejected")}
        for row, job in sorted(self._jobs.items(), key=lambda pair: pair[1]["key"] in failed):
            if self._status(row) != "done":
                follower.add(job, self._under_way.get(row))
        if detach:
            follower.submit_all(known_to_fail=failed)
        else:
            follower.run(budget=budget, known_to_fail=failed, trial=self._labels["batch"] != "only")
        if writes := not detach or bool(follower.stopped):
            rows = {line: row for row, line in self._lines.items()}
            write_results(self._output, self._samples, lambda n: self._journal.job(rows[n]) if n in rows else None)
            if budget:  # nothing is left for it to cap
                self._link.call("DELETE", f"/maitre/budgets/{self._name}")
        return self._outcome() | {"output": str(self._output) if writes else None, "stopped": follower.stopped}

    def _budget(self, cap: int | None) -> str | None:
        """That of a run which was detached or killed stays in force."""
        if cap is None:
            budgets = self._link.call("GET", "/maitre/budgets")["budgets"]
            earlier = next((each for each in budgets if each["name"] == self._name), None)
            return earlier and refusal_of(self._name, parse_usd(earlier["usd"]))
        return set_budget(self._link, self._name, cap, project=self._name)

    def _status(self, row: str) -> str | None:
        return self._journal.entries[row].status if row in self._journal.entries else None

    def _outcome(self) -> dict[str, Any]:
        entries = [self._journal.entries[row] for row in self._jobs if row in self._journal.entries]
        done = [entry for entry in entries if entry.status == "done"]
        failed = [entry.row for entry in entries if entry.status in ("failed", "rejected")]
        known = all(entry.cost_usd is not None for entry in done)
        first = failed and f"line {self._lines[failed[0]]}: {self._journal.job(failed[0])['error']['message']}"
        return {
            "done": len(done),
            "failed": len(failed),
            "not_run": len(self._jobs) - len(done) - len(failed),
            "cost_usd": usd_text(sum(entry.usd for entry in entries)) if known else None,
            "first_error": first or None,
        }


def _fingerprinted(samples: Samples, settings: Settings) -> Iterator[tuple[str, Job]]:
    """Identical rows are numbered, since whoever repeats a prompt may want several answers to it."""
    seen = Counter[str]()
    for sample in samples.each:
        job = settings.job(sample)
        seen[digest := _digest(job)] += 1
        yield f"{digest}-{seen[digest]}", job


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]


def _row_of(key: str) -> str:
    return key.partition(":")[2]


def _journal_of(output: Path) -> Path:
    return output.with_name(output.name + ".progress")
