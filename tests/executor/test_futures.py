"""What `concurrent.futures` promises of every executor."""

import asyncio
import concurrent.futures as futures
import gc
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref

import dask
import pytest

import batchctl
from batchctl.v1 import job_pb2
from harness.conditions import WAIT_TIMEOUT, until


def wait_at(gate, executor):
    return executor.submit(subprocess.call, str(gate), shell=True)


def test_lambdas_closures_and_keywords_travel(pool):
    offset = 10
    assert pool.submit(lambda x, fn, self: x + fn + self + offset, 1, fn=2, self=3).result() == 16
    assert pool.submit(lambda: lambda: offset).result()() == 10


@pytest.mark.parametrize("chunksize", [1, 7, 5000])
def test_map_keeps_the_order_and_ends_with_the_shortest(pool, chunksize):
    assert list(pool.map(pow, range(1200), [2] * 1201, chunksize=chunksize)) == [n * n for n in range(1200)]


def test_map_reads_its_inputs_at_once_unless_it_has_a_buffer(pool):
    eager, lazy = iter(range(9)), iter(range(9))
    all_of_them, buffered = pool.map(str, eager), pool.map(str, lazy, buffersize=2)
    assert (next(eager, None), next(lazy)) == (None, 2)
    assert ("".join(all_of_them), "".join(buffered)) == ("012345678", "01345678")
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(str, [1], chunksize=0)


def test_map_raises_at_the_call_that_failed(pool):
    results = pool.map(divmod, [1, 1, 1], [2, 0, 5])
    assert next(results) == (0, 1)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_map_that_times_out_cancels_what_has_not_started(pool, gate, tmp_path):
    results = pool.map(os.system, [str(gate), str(gate), f"touch {tmp_path}/ran"], timeout=0)
    gate.wait_until_reached(2)
    with pytest.raises(TimeoutError):
        next(results)
    gate.open()
    assert list(pool.map(abs, [1, 2])) == [1, 2]
    assert not (tmp_path / "ran").exists()


def test_only_a_call_that_has_not_started_can_be_cancelled(pool, gate, tmp_path):
    list(pool.map(abs, range(100)))  # So the next ones are prefetched.
    running = [wait_at(gate, pool) for _ in range(2)]
    gate.wait_until_reached(2)
    waiting = [pool.submit((tmp_path / f"ran{n}").touch) for n in range(4)]
    until(lambda: waiting[-1].task_index)
    waiting.append(pool.submit((tmp_path / "ran").touch))

    assert [one.cancel() for one in running + waiting] == [False] * 2 + [True] * 5
    until(lambda: all(one.running() for one in running))
    assert futures.wait(waiting + running, return_when=futures.FIRST_COMPLETED).done <= set(waiting)
    gate.open()
    assert set(futures.as_completed(running + waiting)) == {*running, *waiting}
    assert [one.result() for one in running] == [0, 0]
    assert not list(tmp_path.glob("ran*"))


def test_a_cancel_that_races_with_the_start_tells_the_truth(pool, tmp_path):
    calls = [pool.submit(os.mkdir, tmp_path / str(n)) for n in range(200)]
    cancelled = {n for n in range(199, 0, -7) if calls[n].cancel()}
    futures.wait(calls)
    assert {int(name) for name in os.listdir(tmp_path)} == set(range(200)) - cancelled


def test_an_exception_comes_back_as_itself_with_its_traceback_and_chain(pool):
    def fail():
        try:
            {}["key"]
        except KeyError as error:
            raise FileNotFoundError(2, "gone", "a.txt") from error

    error = (call := pool.submit(fail)).exception()
    assert (type(error), error.filename) == (FileNotFoundError, "a.txt")
    assert 'raise FileNotFoundError(2, "gone", "a.txt")' in str(error.__cause__)
    assert "KeyError: 'key'" in str(error.__cause__)
    assert b"FileNotFoundError" in b"".join(pool.job.logs(task=call.task_index))


def test_exceptions_that_pickle_cannot_rebuild_come_back_too(pool):
    class Picky(Exception):
        def __init__(self, code, *, why):
            super().__init__(f"{code}: {why}")
            self.code, self.lock = code, threading.Lock()

    class Wordy(Exception):
        def __init__(self, name):
            super().__init__(f"no {name}")

    def fail(kind, *arguments, **options):
        raise kind(*arguments, **options)

    picky, wordy = pool.submit(fail, Picky, 4, why="no").exception(), pool.submit(fail, Wordy, "cat").exception()
    assert (type(picky), str(picky), picky.code) == (Picky, "4: no", 4)
    assert (type(wordy), str(wordy)) == (Wordy, "no cat")
    assert pool.submit(fail, SystemExit, 3).exception().code == 3
    assert type(pool.submit(fail, KeyboardInterrupt).exception()) is KeyboardInterrupt


def test_what_cannot_be_pickled_or_unpickled_fails_its_call_alone(pool):
    class Unloadable:
        def __reduce__(self):
            return pickle.loads, (b"?",)

    calls = [pool.submit(id, threading.Lock()), pool.submit(threading.Lock), pool.submit(id, Unloadable())]
    calls.append(pool.submit(Unloadable))
    assert [type(one.exception()) for one in calls] == [TypeError] * 2 + [pickle.UnpicklingError] * 2
    assert pool.submit(abs, -1).result() == 1


def test_a_worker_that_dies_fails_that_call_alone(pool):
    calls = [pool.submit(os._exit, 9) if n == 50 else pool.submit(abs, n) for n in range(100)]
    with pytest.raises(batchctl.CallFailed, match=r"its worker exited .*9"):
        calls.pop(50).result()
    assert [one.result() for one in calls] == [n for n in range(100) if n != 50]


def test_a_call_does_not_see_what_the_last_did_to_its_object(pool):
    class Tally:
        def __init__(self, module):
            self.seen, self.module = [], module

        def add(self, n):
            self.seen.append(n)
            return self.seen

    for tally in (Tally(None), Tally(os)):
        assert list(pool.map(tally.add, range(5))) == [[n] for n in range(5)]


@pytest.mark.parametrize(("in_child", "code"), [(sys.exit, 3), (abs, 0)])
def test_a_process_that_a_call_forks_does_not_answer_for_it(pool, in_child, code):
    def fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := os.fork()) else in_child(3)

    assert pool.submit(fork).result(WAIT_TIMEOUT) == code


def test_threads_and_callbacks_may_submit(pool):
    second = futures.Future()
    pool.submit(abs, -1).add_done_callback(lambda done: second.set_result(pool.submit(str, done.result())))
    with futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: pool.submit(abs, -n).result(), range(40))) == list(range(40))
    assert second.result().result() == "1"


def test_it_keeps_no_result_that_it_has_given_out(pool):
    result = weakref.ref(pool.submit(set).result())
    pool.submit(abs, 1).result()
    assert result() is None


def test_asyncio_and_dask_use_it(pool):
    async def main():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, pow, n, 2) for n in range(3)))

    assert asyncio.run(main()) == [0, 1, 4]
    assert dask.delayed(sum)([dask.delayed(lambda n: n + 1)(n) for n in range(20)]).compute(scheduler=pool) == 210


def test_shutdown_can_cancel_what_waits_and_then_refuses_calls(client, gate):
    pool = batchctl.Executor(1, client=client)
    running, waiting = wait_at(gate, pool), [pool.submit(abs, n) for n in range(50)]
    gate.wait_until_reached()
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(one.cancelled() for one in waiting)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    gate.open()
    pool.shutdown()
    assert running.result(0) == 0


def test_an_initializer_that_fails_breaks_the_executor(client):
    with batchctl.Executor(1, client=client, initializer=int, initargs=["x"]) as pool:
        with pytest.raises(futures.BrokenExecutor, match=r"initializer.*invalid literal") as raised:
            pool.submit(abs, 1).result()
        assert type(raised.value.__cause__) is ValueError
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(abs, 1)


def test_an_executor_that_is_dropped_finishes_its_calls_and_its_job(client):
    pool = batchctl.Executor(1, client=client, timeout=2, name="naps")
    job, late, results = pool.job, pool.submit(time.sleep, 600), pool.map(abs, [-1, -2])
    del pool
    gc.collect()
    assert list(results) == [1, 2]
    assert "timed out" in str(late.exception())
    ended = job.wait()
    assert (ended.name, ended.state) == ("naps", job_pb2.JOB_STATE_FAILED)
    assert [task.state for task in job.tasks()] == [job_pb2.TASK_STATE_FAILED, *[job_pb2.TASK_STATE_SUCCEEDED] * 2]
