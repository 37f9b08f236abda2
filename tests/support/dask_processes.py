"""A real scheduler and workers on loopback, with no Kubernetes. It needs only Dask, so any release can run it."""

import asyncio
import sys

from distributed import Scheduler, Worker


async def main(host, port, http_port):
    where = {"host": f"[{host}]" if ":" in host else host, "dashboard": False}
    async with Scheduler(port=port, dashboard_address=[(host, http_port)], http_prefix="/dask", **where) as scheduler:
        workers = [Worker(scheduler.address, nthreads=1, dashboard_address=[(host, 0)], **where) for _ in range(3)]
        await asyncio.gather(*workers)
        await scheduler.finished()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
