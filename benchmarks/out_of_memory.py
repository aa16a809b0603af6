"""Checks that a build exceeding the job memory limit fails without affecting other traffic."""

import argparse
import sys
import time

from benchmarks.harness import run_temporary_service
from benchmarks.traffic import Traffic
from ctxrec.synthetic.generator import Shape, generate_interactions

LARGE_SHAPE = Shape(users=200_000, items=50_000, events=2_000_000)


def run_out_of_memory(limit_mb: int) -> list[str]:
    """Returns the failed checks."""
    with run_temporary_service(env={"CTXREC_JOB_MEMORY_MB": str(limit_mb)}) as service:
        service.import_log(generate_interactions(LARGE_SHAPE).to_interactions())
        traffic = Traffic([service.url], seed=0)
        traffic.prepare()
        problems = traffic.problems
        with traffic.run_in_background(
            [traffic.post_with_retries, traffic.rebuild, traffic.recommend]
        ):
            started = time.monotonic()
            try:
                service.build_model("default", {"algorithm": "auto"})
                problems.append(f"The build needed less than {limit_mb} MB")
            except RuntimeError as error:
                print(f"After {time.monotonic() - started:.1f} s: {error}")
                if "out of memory" not in str(error):
                    problems.append("The error does not name the cause")
            service.build_model("default", {"algorithm": "popular"})
        print(f"{len(traffic.job_ids)} other jobs; statuses {dict(traffic.statuses)}")
        if traffic.statuses.keys() - {200, 202} or "restarting" in service.process.output:
            problems.append(
                f"Other requests failed, or a process restarted:\n{service.process.output}"
            )
        return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=700, help="job memory limit in MB")
    sys.exit("\n".join(run_out_of_memory(parser.parse_args().limit)) or None)
