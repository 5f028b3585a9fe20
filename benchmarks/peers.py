"""No-op jobs in huey and procrastinate, run in their own environment. Usage: huey FILE | procrastinate URL, then COUNT.

It prints the jobs a second: stored by huey, or drained by procrastinate.
"""

import asyncio
import importlib
import sys
import time


def huey(file: str, count: int) -> float:
    task = importlib.import_module("huey").SqliteHuey(filename=file, fsync=False).task(name="nothing")(lambda _: None)
    began = time.perf_counter()
    for number in range(count):
        task(number)
    return count / (time.perf_counter() - began)


async def procrastinate(url: str, count: int) -> float:
    async def nothing(number: int) -> None:
        pass

    library = importlib.import_module("procrastinate")
    app = library.App(connector=library.PsycopgConnector(conninfo=url))
    task = app.task(name="nothing")(nothing)
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await task.batch_defer_async(*({"number": number} for number in range(count)))
        began = time.perf_counter()
        await app.run_worker_async(concurrency=8, wait=False)
        return count / (time.perf_counter() - began)


if __name__ == "__main__":
    name, place, count = sys.argv[1:]
    print(huey(place, int(count)) if name == "huey" else asyncio.run(procrastinate(place, int(count))))
