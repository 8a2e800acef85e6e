"""The path through NCCL, as far as it can be followed with no GPU."""

import re

import pytest

from tests.cluster.jobs import launch

pytest.importorskip("cuda.bindings")
from tests.cluster import on_fake_driver


def test_each_worker_drives_its_own_card_and_all_call_nccl_alike(tmp_path):
    job = launch(3, on_fake_driver.train, folder=tmp_path)
    assert job.status == 0
    chief = job.results[0]
    for rank, own in enumerate(job.results):
        assert "Start one process for each GPU" in own["too few"]
        assert (own["own"], own["contexts"]) == (f"gpu:{3 - rank}", {1 + rank})
        assert own["timed"] == [{True}, {False}]
        assert not own["races"]
        assert own["calls"] == chief["calls"]
        assert (own["replays"], own["replays after a refusal"]) == (12, 0)
    start, *calls = chief["calls"]
    assert (*start[:2], *start[3:]) == ("init", 3, "0", "1")  # no graph registration, and no peer copies
    assert {call[0] for call in calls} == {"all_reduce", "all_gather"}
    assert all((*call[:3], "plain") in calls[:n] for n, call in enumerate(calls) if call[3] == "captured")


def test_every_block_of_a_loop_connects_before_the_step_starts(tmp_path):
    job = launch(2, on_fake_driver.loop, folder=tmp_path)
    assert job.status == 0
    (calls, before_the_step), other = job.results
    assert sum(call[-1] == "plain" for call in calls) >= 3  # before, in and after the loop
    assert (before_the_step, calls) == (len(calls), other[0])


def test_a_link_that_corrupts_sums_ends_the_job(tmp_path):
    job = launch(2, on_fake_driver.corrupt_link, folder=tmp_path)
    assert job.status != 0
    assert re.search("wrong sum of random numbers on worker 1.*all_reduce='host'", job.output)


@pytest.mark.parametrize(
    ("cause", "words"), [("silence", "Timed out after 2 s.*NCCL_P2P_DISABLE"), ("network", "a network error")]
)
def test_a_collective_that_never_ends_ends_the_job(cause, words, tmp_path):
    job = launch(2, on_fake_driver.hang, cause, folder=tmp_path)
    assert job.status != 0
    assert re.search(words, job.output)
