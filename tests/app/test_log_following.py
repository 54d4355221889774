"""A follower of a log, at moments that only a test inside the server's process can choose."""

import asyncio
import threading

from batchctl.app.app import running_app
from batchctl.app.config.settings import Settings
from batchctl.app.jobs.log_recorder import LogRecorder
from batchctl.app.jobs.logs import LogQuery
from batchctl.app.principals import own_user
from batchctl.home import Home
from batchctl.spec.spec import JobSpec, Policy, Shape, Step, Submission
from batchctl.store.writer import Writer


def test_a_follower_is_told_of_a_lost_end_while_that_end_is_being_committed(tmp_path, monkeypatch, gate):
    """The store then shows the job as ended, while memory still has the beginning of its log."""
    is_on_disk, may_return = threading.Event(), threading.Event()
    commit, on_printed = Writer.commit, LogRecorder.on_printed

    def commit_and_pause_at_the_end(writer, decision):
        commit(writer, decision)
        if any(job.state.is_final for job in decision.jobs.values()):
            is_on_disk.set()
            may_return.wait(60)

    def lose_all_but_the_first_piece(recorder, piece):
        if piece.offset == 0:
            on_printed(recorder, piece)

    monkeypatch.setattr(Writer, "commit", commit_and_pause_at_the_end)
    monkeypatch.setattr(LogRecorder, "on_printed", lose_all_but_the_first_piece)
    step = Step(command=("sh", "-c", f"echo kept; {gate}; echo was lost"))
    spec = JobSpec(steps=(step,), workdir=str(tmp_path), policy=Policy(Shape(10)))

    async def follow():
        home = Home.locate(tmp_path / "home")
        home.create()
        async with running_app(home, Settings(), dispatch=True) as app, asyncio.timeout(60):
            job_id = await app.submissions.submit(Submission(spec, "ann"), {}, own_user())
            pieces = (piece async for _, piece in app.logs.read(LogQuery(job_id, follow=True)) if piece.end)
            try:
                first = await anext(pieces)
                gate.open()
                assert await asyncio.to_thread(is_on_disk.wait, 60)
                return first, [piece async for piece in pieces]
            finally:
                may_return.set()

    first, rest = asyncio.run(follow())

    assert first.data == b"kept\n"
    assert [(piece.data, piece.dropped) for piece in rest] == [(b"", len("was lost\n"))]
