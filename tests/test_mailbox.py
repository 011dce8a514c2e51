import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty

import pytest

from fanout_core.runtime.mailbox import Mailbox

FOR_EVER = 3600  # A wait of this length ends only by the test's timeout.


def test_a_tiny_timeout_always_ends():
    mailbox = Mailbox()
    for number in range(5000):
        mailbox.put(number)
        assert mailbox.get() == number
        with pytest.raises(Empty):
            mailbox.get(timeout=1e-6)


def test_no_wake_up_is_lost():
    there, back = Mailbox(), Mailbox()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [back.put(there.get(timeout=60)) for _ in range(2000)])
        for number in range(2000):
            there.put(number)
            assert back.get(timeout=FOR_EVER) == number


def test_gathering_ends_with_the_last_expected_item_and_later_ones_wake_the_reader():
    mailbox = Mailbox()
    with ThreadPoolExecutor(1) as reader:
        gathered = reader.submit(mailbox.gather, 5, FOR_EVER)
        sent = 0
        while not gathered.done():
            mailbox.put(sent)
            sent += 1
        assert sent >= 5
        assert [mailbox.get() for _ in range(sent)] == list(range(sent))
        later = reader.submit(mailbox.get, FOR_EVER)
        mailbox.put("later")
        assert later.result() == "later"


def test_a_lone_caller_is_not_waited_for_and_missing_ones_only_for_a_while():
    mailbox = Mailbox()
    mailbox.gather(2, FOR_EVER)
    mailbox.gather(50, 0.001)
    assert not mailbox


def test_no_item_waits_while_a_reader_sleeps():
    mailbox, all_have_one = Mailbox(), threading.Barrier(5)

    def take_one_each_round():
        for _ in range(500):
            while True:
                with suppress(Empty):
                    mailbox.get(timeout=FOR_EVER)
                    break
            all_have_one.wait()

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(take_one_each_round) for _ in range(4)]
        for _ in range(500):
            for number in range(4):
                mailbox.put(number)
            all_have_one.wait()
    assert ([reader.result() for reader in readers], bool(mailbox)) == ([None] * 4, False)
