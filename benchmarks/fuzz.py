"""Runs Schemathesis over the whole OpenAPI spec, and fails on any server error."""

import argparse
import subprocess
import sys

from benchmarks.harness import run_temporary_service
from ctxrec.synthetic.shop import generate_shop
from tests.support.processes import run_sql

# A configured key stays valid whichever keys the fuzzer creates or deletes.
API_KEY = "fuzz"
# With random dataset names, nearly every request would return 404.
CONFIG = """
[parameters]
"query.dataset" = "default"
"""


def run_fuzzer(max_examples: int, seed: int, phases: str) -> list[str]:
    """Returns the failures: server errors, retried jobs and logged tracebacks."""
    with run_temporary_service(env={"CTXREC_API_KEY": API_KEY}) as service:
        service.client.headers["Authorization"] = f"Bearer {API_KEY}"
        shop = generate_shop(50)
        service.client.put("/items", json=shop.items).raise_for_status()
        service.client.post("/interactions", json=shop.events).raise_for_status()
        service.build_model("default", {"algorithm": "auto"})
        (service.directory / "schemathesis.toml").write_text(CONFIG)
        options = {
            "header": f"Authorization: Bearer {API_KEY}",
            "checks": "not_a_server_error",
            "phases": phases,
            "max-examples": max_examples,
            "seed": seed,
            "suppress-health-check": "all",
            "warnings": "off",
        }
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
        command += [f"--{name}={value}" for name, value in options.items()]
        problems = []
        if subprocess.run(command, cwd=service.directory).returncode:
            problems.append("Schemathesis failed: see its report")
        # A job is retried only after an unexpected exception.
        retried_jobs_query = "SELECT kind, params, error FROM jobs WHERE attempt > 1"
        problems += [
            f"Job was retried: {dict(job)}"
            for job in run_sql(service.database_url, retried_jobs_query)
        ]
        return problems + [
            line for line in service.process.output.split("\n") if "Traceback" in line
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=100, help="per operation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--phases", default="examples,coverage,fuzzing,stateful")
    options = parser.parse_args()
    sys.exit("\n".join(run_fuzzer(options.examples, options.seed, options.phases)) or None)
