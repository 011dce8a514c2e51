"""A timeout holds whatever the handler is blocked in."""

import pytest
from dramatiq import Message

from tests.dying.checks import PATIENCE, assert_all_succeed_with_no_retry, runs, setbacks
from tests.support.processes import is_running
from tests.support.waiting import wait_until

TIMED_OUT = "TimeoutError: timed out after 1 s"


def test_python_and_async_code_unwind_and_keep_their_process(fleet):
    worker = fleet.worker()
    [process] = worker.children()
    tasks = [fleet.client.submit("timed", [{"do": "spin"}]), fleet.client.submit("timed_async", [{"do": "await"}])]

    for task in tasks:
        task.wait(PATIENCE)
        assert setbacks(fleet, task) == [("0", "retry", TIMED_OUT), ("0", "failed", TIMED_OUT)]
        assert len(fleet.notes("end", task)) == 2
    assert worker.children() == [process]


@pytest.mark.slow
def test_a_socket_read_past_its_timeout_is_a_transient_error_and_keeps_its_place_until_it_ends(fleet):
    fleet.worker(processes=2, CAP=1)
    task = fleet.client.submit("timed", [{"do": "socket", "once": True}, {}])

    hung, *_ = fleet.wait_for_notes("start", 2)
    assert not is_running(hung["pid"])

    assert task.wait(PATIENCE).succeeded == 2
    assert [record.attempts for record in task.items()] == [2, 1]
    assert setbacks(fleet, task) == [("0", "retry", TIMED_OUT)]


@pytest.mark.slow
def test_a_hung_processs_other_items_finish_or_are_handed_back_free(fleet):
    worker = fleet.worker(FANOUT_GRACE=4)
    neighbours = fleet.client.submit("rough", [{"gate": "go"}, {"do": "sleep", "once": True}])
    fleet.wait_for_notes("start", 2)
    hung = fleet.client.submit("strict", [{"do": "sleep"}])

    worker.wait_for_log("process_hung")
    fleet.open("go")

    assert_all_succeed_with_no_retry(fleet, neighbours, 2)
    assert (runs(fleet, neighbours), setbacks(fleet, neighbours)) == ({"0": 1, "1": 2}, [])
    hung.wait(PATIENCE)
    assert setbacks(fleet, hung) == [("0", "failed", TIMED_OUT)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "deed", "waiting"), [("strict", "gil", "spin"), ("strict_async", "block_loop", "await")]
)
def test_a_handler_that_holds_up_its_whole_process_times_out_alone(fleet, job, deed, waiting):
    fleet.worker(TIMEOUT=2)
    # The neighbours would unwind at their own timeouts, if they were let run.
    task = fleet.client.submit(job, [{"do": deed, "neighbours": 2}] + [{"do": waiting, "once": True}] * 2)

    task.wait(PATIENCE)
    assert [(record.state, record.error) for record in task.items()] == [
        ("failed", "TimeoutError: timed out after 2 s"),
        ("succeeded", None),
        ("succeeded", None),
    ]
    assert runs(fleet, task) == {"0": 2, "1": 2, "2": 2}


@pytest.mark.slow
def test_a_manager_times_out_whether_or_not_it_can_unwind(fleet):
    fleet.worker()
    tasks = [fleet.client.submit("slow_list", params={"do": deed}) for deed in ("spin", "socket")]

    for task in tasks:
        status = task.wait(PATIENCE)
        assert (status.state, status.error) == ("failed", TIMED_OUT)
    assert len(fleet.notes("list")) == 4


@pytest.mark.slow
def test_an_ordinary_actors_time_limit_holds_in_a_sleep_and_spends_its_retries(fleet):
    fleet.worker()
    fleet.client.broker.enqueue(Message("open", "plain", ("sleep", "sleep", "sleep"), {}, {}))

    wait_until(lambda: fleet.query("SELECT state FROM fanout.queue") == [("rejected",)], timeout=PATIENCE)
    assert len(fleet.notes("plain")) == 2


@pytest.mark.slow
def test_runs_that_a_hung_handler_holds_up_do_not_wait_out_the_grace_period(fleet):
    worker = fleet.worker(FANOUT_LEASE=2)
    neighbour = fleet.client.submit("rough", [{"gate": "go"}])
    fleet.wait_for_notes("start")
    hung = fleet.client.submit("strict", [{"do": "gil", "neighbours": 0}])

    assert [line["runs"] for line in worker.wait_for_log("runs_cut")] == [1]
    fleet.open("go")

    assert_all_succeed_with_no_retry(fleet, neighbour, 1)
    assert hung.wait(PATIENCE).failed == 1


@pytest.mark.slow
def test_a_process_that_stops_tending_its_claims_is_replaced(fleet):
    worker = fleet.worker(STUCK=0.5, FANOUT_GRACE=1)
    task = fleet.client.submit("rough", [{"do": "jam_dispatcher", "once": True}])

    assert_all_succeed_with_no_retry(fleet, task, 1)
    assert len(worker.logs("process_hung")) == 1
