"""Jobs that other threads run while Python goes on compiling."""

import threading

from relax.runtime.background import Background


def test_a_job_runs_once_when_no_more_threads_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    background, release, runs = Background(2), threading.Event(), []
    background.start(release.wait)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    wait = background.start(lambda: runs.append(1) or "done")
    release.set()
    background._pool.shutdown()  # which lets the first thread finish the queue
    assert (wait(), runs) == ("done", [1])
