"""Which fault the evidence blames for a lost run."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.chaos.evidence import Evidence
from tests.chaos.faults import Fault

WORKER, PID, TOKEN = 10, 11, 12
EARLY, LATE = (Fault("stop_pod", True, 0, WORKER, began=began, ended=began + 8) for began in (100, 300))


@pytest.mark.parametrize(("hung_at", "cause"), [(108.1, EARLY), (308.1, LATE), (200, None)])
def test_a_stop_explains_only_the_hung_process_that_is_found_as_it_ends(hung_at, cause):
    line = {"event": "process_hung", "pid": PID, "timestamp": datetime.fromtimestamp(hung_at, UTC).isoformat()}
    evidence = Evidence.__new__(Evidence)
    vars(evidence).update(
        options=SimpleNamespace(lease=4, grace=2),
        faults=[EARLY, LATE],
        worker_logs=[(WORKER, json.dumps(line))],
        claims={TOKEN: SimpleNamespace(worker=WORKER, process=1)},
        releases={TOKEN: SimpleNamespace(at=hung_at + 2, xid=1)},
        runs={TOKEN: SimpleNamespace(pid=PID, ending=None)},
        reclaims={},
    )
    assert evidence.cause_of_loss(TOKEN) is cause
