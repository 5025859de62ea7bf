"""Logins keep their order, or a dead node's timeout would start only after all the live nodes."""

import sys
import threading

import pytest

from fabfile.transport.gate import FifoSemaphore
from support.waiting import wait_until


def queue_up(places, served, name):
    def take_a_turn():
        with places:
            served.append(name)

    thread = threading.Thread(target=take_a_turn, daemon=True)
    thread.start()
    wait_until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "wait")


def test_a_newcomer_does_not_overtake_those_who_wait():
    places, served = FifoSemaphore(1), []
    with places:
        for name in "abc":
            queue_up(places, served, name)
        assert served == []
    with places:
        assert served == ["a", "b", "c"]


def test_ctrl_c_while_waiting_loses_no_place(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    places, served = FifoSemaphore(1), []
    with places:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Event, "wait", interrupt)
            with pytest.raises(KeyboardInterrupt), places:
                pass
        queue_up(places, served, "next")
    wait_until(lambda: served == ["next"])
