"""python -m tests.simulation [COUNT] [--first SEED]: run many seeds. With a COUNT of 1, tell that seed's story."""

import argparse
import logging
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World


def attempt(seed):
    try:
        return World(seed).run().fired, None
    except Exception:
        return Counter(), f"seed {seed}: {traceback.format_exc(limit=-3)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING if args.count == 1 else logging.ERROR, format="%(message)s")
    fired = Counter()
    failures = 0
    with ProcessPoolExecutor(args.processes) as pool:
        for counts, failure in pool.map(attempt, range(args.first, args.first + args.count), chunksize=20):
            fired += counts
            if failure:
                failures += 1
                print(failure, flush=True)
    print(", ".join(f"{name}: {count}" for name, count in sorted(fired.items())))
    print(f"{args.count - failures} passed, {failures} failed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
