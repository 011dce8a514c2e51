"""What a limit knew in release 0.2.0 still holds after the upgrade."""

from contextlib import closing

import pytest

from fanout_core import Fanout
from tests.release.test_dumps import dump_of
from tests.sharing.watching import limit
from tests.support.by_hand import HandWorker
from tests.support.postgres import query


def test_a_limit_keeps_its_outage_its_pace_and_its_window(empty_url):
    query(empty_url, dump_of("0002"))
    query(
        empty_url,
        """UPDATE fanout.pace SET spent = 40, grants = 9, answered = 3, found_rate = 2, outage_grant = 8,
               outage_since = now(), outage_error = 'HTTP 503', patient_until = now() + '1 h',
               probe_at = now() + '10 min', probe_gap = 600, granted_at = now();
           DELETE FROM fanout.spend;
           INSERT INTO fanout.spend VALUES ('provider', 30, now() + '1 h')""",
    )
    with closing(Fanout(empty_url)) as app:
        app.migrate()
        worker = HandWorker(app)
        worker.tell_limit("provider", answered=8)
        seen = limit(app, "provider")
        assert (seen.held, seen.outage.error, seen.spent) == ("outage", "HTTP 503", 40)
        assert seen.found_rate == pytest.approx(2, rel=0.01)
        assert query(empty_url, "SELECT limit_key, charged_before FROM fanout.limit_window") == [("provider", 30)]
        worker.tell_limit("provider", answered=9)
        assert limit(app, "provider").held is None
