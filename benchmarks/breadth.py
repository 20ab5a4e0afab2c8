"""Every public entry point, by size, container and kind of instruments, beside the fastest peer.

A cell gives our time, and in brackets the peer's time over ours. Sizes use arrays and 3 instruments. The other
columns have n rows, except the last: 10,000 rows and one label column of 2,000 categories.
"""

import re
import time
import warnings

import breadth_jobs  # noqa: F401  (fills JOBS)
from breadth_cases import EVERY, JOBS, Case
from timing import duration, header, options, peer_seconds, row, seconds

BUDGET = 0.05
PATIENCE = 0.3
LABELLED_ROWS = 10_000


def cell(make, case):
    jobs = make(case)
    ours, peer = jobs if isinstance(jobs, tuple) else (jobs, None)
    taken = seconds(ours, BUDGET, PATIENCE)
    if peer is None:
        return duration(taken)
    ratio = peer_seconds(peer, BUDGET, PATIENCE) / taken
    time.sleep(0.15)  # the peer's BLAS threads keep spinning, and would slow the next job
    return f"{duration(taken)} ({ratio:,.1f}x)"


def cells(make, n, variants, device):
    if n is None:
        return ["", cell(make, Case(100, "arrays", device)), *[""] * (2 + len(EVERY))]
    cases = [Case(n * factor, "arrays", device) for factor in (1, 10, 100)]
    cases += [Case(LABELLED_ROWS if name == "categories" else n, name, device) for name in EVERY]
    return [f"{n:,}", *(cell(make, case) if case.variant in ("arrays", *variants) else "" for case in cases)]


if __name__ == "__main__":
    chosen = options(__doc__, only="a regular expression: time only the jobs whose names it matches")
    warnings.simplefilter("ignore")
    header("job (peer)", "n", "n rows", "10 n", "100 n", *EVERY)
    for name, (make, n, variants, peer) in JOBS.items():
        if re.search(chosen.only, name):
            row(f"{name} ({peer})" if peer else name, *cells(make, n, variants, chosen.device))
