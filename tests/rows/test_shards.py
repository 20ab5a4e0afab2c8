"""Two real processes on the loopback interface, against one."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import shard_jobs
from helpers import Covariance

import pyro_invariance as inv

pytestmark = pytest.mark.xdist_group("shards")  # one worker starts the processes for all


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("shards"), {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    processes = [
        subprocess.Popen([sys.executable, shard_jobs.__file__, folder, rank], env=environment) for rank in "01"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in "01"]


@pytest.mark.parametrize("name", shard_jobs.JOBS)
def test_shards_give_the_fit_to_their_union(ranks, name):
    job, tolerance = shard_jobs.JOBS[name]
    np.testing.assert_allclose(ranks[0][name], ranks[1][name], rtol=1e-12)
    np.testing.assert_allclose(ranks[0][name], job(None), atol=tolerance)


def test_bad_input_on_one_rank_is_an_error_on_all(ranks):
    for results in ranks:
        assert [cause for cause, heard in results["errors"].items() if cause not in heard] == []


def test_what_cannot_be_summed_is_refused():
    with pytest.raises(ValueError, match="needs sums over all rows"):
        inv.Trainer(Covariance(), process_group=object())
