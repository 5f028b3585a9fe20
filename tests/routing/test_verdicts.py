import contextlib

from msgspec.structs import replace

from maitre.store import routing as sql
from maitre.store.database import Database

SUBJECT = ("sum", "api", "mini", "")


def test_old_verdicts_age_out(home, database_url):
    def tallies(db):
        verdicts = [sql.Verdict(str(n), str(n), n, *SUBJECT, "caller", int(n < 100), 2, 1) for n in range(150)]
        sql.add_verdicts(db, verdicts + verdicts[-5:])
        for sample in ("one", "two"):  # an answer counts once, under whatever name
            sql.add_verdicts(db, [replace(verdicts[-1], judged=sample)])
        found = [sql.tally(db, SUBJECT, now) for now in (0, sql.VERDICTS_LAST_MS + 139)]
        return [(tally.good, tally.count, tally.input) for tally in found]

    with contextlib.closing(Database(home / "spend.db", database_url)) as database:
        assert database.write_now(tallies) == [(50, 100, 200), (0, 10, 20)]
