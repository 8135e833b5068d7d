"""`python -m benchmarks.worker URL JOB REPORT [--profile]`: do one job, and write its figures."""

import json
import sys

from ..job import Figures, Job, Order


def run(url: str, job: Job, profile: bool) -> Figures:
    if job.probe == "terminal":
        from .terminal import run_command

        return run_command(url, job.order)

    if job.probe in ("follower", "takeover"):
        from . import journal

        return (journal.follow if job.probe == "follower" else journal.take_over)(url, job)

    from . import drive

    if job.transport == "sync":
        run_sync = drive.run_sync_crowd if job.order.quorum > 1 else drive.run_sync
        return run_sync(url, job, profile)

    import asyncio

    return asyncio.run(drive.run_async(url, job, profile))


def main() -> None:
    url, job_json, report_path, *flags = sys.argv[1:]
    contender, order, *rest = json.loads(job_json)
    figures = run(url, Job(contender, Order(*order), *rest), "--profile" in flags)
    with open(report_path, "w") as report:
        json.dump(figures, report)


main()
