"""Kills a run at random moments, locally and on S3, and counts what was lost or paid twice.

The method is in tests/support/soak.py. Needs `make install` and `scripts/install-service seaweedfs`.
"""

import argparse
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.buckets import s3_bucket
from support.loopback import SETTINGS
from support.processes import prefect_server
from support.soak import BOUND, STAGES, soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--where", nargs="+", choices=["local", "s3"], default=["local", "s3"])
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(SETTINGS, PREFECT_HOME=home)
        with prefect_server(home) as os.environ["PREFECT_API_URL"]:
            for where in args.where:
                folder = Path(tempfile.mkdtemp(dir=home))
                with s3_bucket(Path(tempfile.mkdtemp(dir=home))) if where == "s3" else nullcontext() as bucket:
                    result = soak(folder, args.kills, bucket, args.seed)
                stages = ", ".join(f"{stage} {result.by_stage[stage]}" for stage in STAGES)
                print(f"{where}: {result.kills} kills ({stages}); {result.published} whole runs")
                print(f"  {result.requests:,} requests, {result.repaid.total():,} of them paid twice")
                print(f"  most for one kill: {max(result.repaid.values(), default=0)} (bound: {BOUND})")
                print(f"  {result.reads:,} reads of the output; faults: {dict(result.faults) or 'none'}", flush=True)
                failed |= bool(result.faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
