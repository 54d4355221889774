"""Makes, lists, tests and removes notifiers, and delivers their notices.

Each notifier has a duty of its own, which sends one notice at a time. So a receiver that is dead holds one thread, and
delays only its own notices. A notice is removed after its receiver has taken it, so a kill in between sends it again.
"""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from batchctl import os_users
from batchctl.app.access.tokens import Tokens
from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.maintenance.duties import Duty, run_forever
from batchctl.app.notifications import senders
from batchctl.app.notifications.messages import message_for
from batchctl.app.notifications.queueing import notices_of
from batchctl.app.principals import own_user
from batchctl.core.model.decision import Decision
from batchctl.core.model.principal import Principal, Role
from batchctl.data.log_store import LogStore
from batchctl.errors import AlreadyExists, Exhausted, Forbidden, NotFound, WrongState, quoted
from batchctl.spec import checks, limits
from batchctl.spec.spec import JobSpec
from batchctl.store.notifiers import Delivery, Notice, NoticeType, Notifier, NotifierState, row_for
from batchctl.store.store import Store

logger = logging.getLogger(__name__)

NOTIFIERS = "notifiers"  # The topic that wakes when any of them changes.
_EVERY_END = (NoticeType.SUCCEEDED, NoticeType.FAILED, NoticeType.CANCELLED)
_FIRST_DELAY, _LONGEST_DELAY = 1.0, 600.0
_LONGEST_TRY = 60.0  # for what has no time limit of its own, such as Apprise with a receiver that trickles
# The results of a round of deliveries share one transaction. A kill repeats at most one round.
_ROUND_LENGTH, _ROUND_SECONDS = 50, 1.0
# After a failure the whole notifier pauses. Otherwise thousands of notices would each try a dead receiver.
_PAUSE_PER_FAILURE, _LONGEST_PAUSE = 0.02, 60.0


class NotifierView(NamedTuple):
    name: str
    user: str
    state: NotifierState
    # Only for a caller who may read its owner's work:
    details: Notifier | None = None  # without its URL and its secret
    target: str = ""
    pending: int = 0


class Notifiers:
    def __init__(
        self, settings: Settings, store: Store, logs: LogStore, tokens: Tokens, commits: CommitLoop, watchers: Watchers
    ) -> None:
        self.web_url = ""  # the dashboard's, once it listens
        self._settings = settings
        self._store = store
        self._table = store.notifiers
        self._logs = logs
        self._tokens = tokens
        self._commits = commits
        self._watchers = watchers
        self._by_name = {notifier.name: notifier for notifier in self._table.all()}
        self._duties: dict[str, asyncio.Task[None]] = {}
        self._queued_for: set[str] = set()  # in the commit that is under way
        self._changing = asyncio.Lock()

    def open(self) -> None:
        for notifier in self._by_name.values():
            self._start(notifier)

    def close(self) -> None:
        for task in self._duties.values():
            task.cancel()

    async def all(self, by: Principal) -> list[NotifierView]:
        pending = await asyncio.to_thread(self._table.pending_counts)
        return [self._view_of(self._by_name[name], pending.get(name, 0), by) for name in sorted(self._by_name)]

    async def create(
        self, name: str, url: str, on: Collection[NoticeType], all_jobs: bool, by: Principal
    ) -> tuple[NotifierView, str]:
        """Returns the notifier and, for a webhook, its secret."""
        checks.check_name("name", name)
        senders.check_form(url)
        secret = senders.new_secret() if senders.is_webhook(url) else ""
        notifier = Notifier(
            name=name,
            user=by.user,
            os_user=by.os_user,
            url=url,
            secret=secret,
            on=tuple(on or _EVERY_END),
            all_jobs=all_jobs,
            is_shared=by.role is Role.ADMIN,
            created_at=time.time(),
            token_hash=self._tokens.hash_behind(by),
        )
        if not self._is_allowed(notifier):
            raise Forbidden(
                f"only an administrator may make a notifier for {senders.target_of(url)}. Ask one to make it, or to "
                "allow the host of an http(s) URL in the server's setting notify_hosts.",
                setting="notify_hosts",
            )
        if not senders.is_webhook(url):
            await asyncio.to_thread(senders.apprise_for, url)
        await uninterrupted(self._add(notifier))  # Memory must follow the store, even if the caller hangs up.
        return self._view_of(notifier, 0, by), secret

    async def test(self, name: str, by: Principal) -> None:
        """Sends a test notice. If the receiver takes it, the notices that wait for their next try are sent at once."""
        notifier = self._to_change(name, by)
        error = await self._send(notifier, _new_id(), Notice("notifier", "tested", time.time(), by.user, name))
        if self._count_try(notifier, error):
            await self._commits.write(self._table.save, self._by_name[name])
        if error:
            raise WrongState(f"{name} could not deliver a notice to {senders.target_of(notifier.url)} ({error}).")
        await self._commits.write(self._table.make_due, name)
        self._watchers.wake([_topic_of(name)])

    async def delete(self, name: str, by: Principal) -> None:
        await uninterrupted(self._remove(name, by))

    async def assign(self, user: str, os_user: str) -> bool:
        """Gives the OS user to that user's notifiers which have none. Returns whether there were any."""
        async with self._changing:
            names = [name for name, one in self._by_name.items() if one.user == user and one.os_user is None]
            for name in names:
                await self._commits.write(self._table.save, replace(self._by_name[name], os_user=os_user))
                self._by_name[name] = replace(self._by_name[name], os_user=os_user)
        return bool(names)

    def check_named(self, spec: JobSpec, by: Principal) -> None:
        for name in spec.policy.notify:
            notifier = self._named(name, "notify")
            if not notifier.serves(by):
                problem = f"{name} belongs to {quoted(notifier.user)}. Name your own notifier, or an administrator's."
                raise Forbidden(problem, field="notify")
            if cause := self._why_disabled(notifier):
                raise WrongState(f"{name} sends nothing, as {cause}. Name another notifier.", field="notify")

    def _named(self, name: str, field: str) -> Notifier:
        if name not in self._by_name:
            raise NotFound(f"there is no notifier {quoted(name)}. `batchctl notifier ls` lists them.", field=field)
        return self._by_name[name]

    def _to_change(self, name: str, by: Principal) -> Notifier:
        notifier = self._named(name, "name")
        by.check_may_change(notifier, f"notifier {name}")
        return notifier

    def _view_of(self, notifier: Notifier, pending: int, by: Principal) -> NotifierView:
        if cause := self._why_disabled(notifier):
            notifier = replace(notifier, failures=max(notifier.failures, 1), last_error=cause)
        view = NotifierView(notifier.name, notifier.user, notifier.state)
        if not by.may_read(notifier):
            return view
        details = replace(notifier, url="", secret="")
        return view._replace(details=details, target=senders.target_of(notifier.url), pending=pending)

    def _why_disabled(self, notifier: Notifier) -> str:
        """A notice has lines of a job's log. So a notifier sends nothing once its maker has lost the right to them."""
        if self._tokens.is_revoked(notifier.token_hash):
            return f"the token {notifier.user} that made it was revoked"
        is_by_os_admin = notifier.is_shared and not notifier.token_hash and notifier.user != own_user().user
        if is_by_os_admin and notifier.os_user and not os_users.is_admin(notifier.os_user, self._settings.admins):
            return f"{notifier.user}, who made it, is no longer an administrator"
        return ""

    def _is_allowed(self, notifier: Notifier) -> bool:
        return notifier.is_shared or senders.is_on_one_of(notifier.url, self._settings.notify_hosts)

    async def _add(self, notifier: Notifier) -> None:
        async with self._changing:
            if notifier.name in self._by_name:
                problem = f"there is a notifier {notifier.name} already. Remove it, or choose another name."
                raise AlreadyExists(problem, field="name")
            if sum(one.user == notifier.user for one in self._by_name.values()) >= limits.NOTIFIERS_PER_USER:
                raise Exhausted(f"you have {limits.NOTIFIERS_PER_USER} notifiers, the limit. Remove one.")
            await self._commits.write(self._table.add, notifier)
            self._start(notifier)
        logger.info("made a notifier", extra={"notifier": notifier.name, "by": notifier.user})

    async def _remove(self, name: str, by: Principal) -> None:
        async with self._changing:
            notifier = self._to_change(name, by)
            # Memory goes first: a commit that queued a notice for a notifier with no row would fail.
            del self._by_name[name]
            self._duties.pop(name).cancel()
            try:
                await self._commits.write(self._table.remove, name)
            except Exception:
                self._start(notifier)
                raise
        self._watchers.wake([NOTIFIERS])
        logger.info("removed a notifier", extra={"notifier": name, "by": by.user})

    def _start(self, notifier: Notifier) -> None:
        name = notifier.name
        duty = Duty(f"the delivery to {name}", partial(self._deliver_round, name), _topic_of(name))
        self._by_name[name], self._duties[name] = notifier, asyncio.create_task(run_forever(duty, self._watchers))
        self._watchers.wake([NOTIFIERS])

    def queue_notices(self, decision: Decision) -> None:
        if self._by_name:
            for notifier, notice in notices_of(decision, self._by_name, self._store.reader, time.time()):
                if self._tokens.is_revoked(notifier.token_hash):  # It will never send again.
                    continue
                decision.extra_rows.append(row_for(notifier.name, _new_id(), notice))
                self._queued_for.add(notifier.name)

    def wake_senders(self) -> None:
        while self._queued_for:
            self._watchers.wake([_topic_of(self._queued_for.pop())])

    async def _deliver_round(self, name: str) -> float | None:
        """Returns the time of the next round, if any notice waits."""
        if not self._commits.is_writable:  # The same notices would be sent in every round.
            return time.time() + _FIRST_DELAY
        waiting = self._table.next_deliveries(name, _ROUND_LENGTH)
        if not waiting or self._tokens.is_revoked(self._by_name[name].token_hash):
            return None
        if not _is_due(waiting[0]):
            return waiting[0].due_at
        delivered = []
        postponed = None
        end = time.monotonic() + _ROUND_SECONDS
        for delivery in waiting:
            if postponed or not _is_due(delivery) or time.monotonic() > end:
                break
            error = await self._send(self._by_name[name], delivery.id, delivery.notice)
            self._count_try(self._by_name[name], error)
            if error:
                postponed = _postponed(delivery)
            else:
                delivered.append(delivery.position)
        notifier = self._by_name[name]
        await self._commits.write(self._table.save, notifier, delivered, postponed)
        self._watchers.wake([NOTIFIERS])
        await asyncio.sleep(min(notifier.failures * _PAUSE_PER_FAILURE, _LONGEST_PAUSE))
        return time.time()

    async def _send(self, notifier: Notifier, delivery_id: str, notice: Notice) -> str:
        """Returns why the notice was not delivered, or an empty string if it was."""
        if cause := self._why_disabled(notifier):
            return cause
        if not self._is_allowed(notifier):
            return "the server's setting notify_hosts no longer allows its host"
        try:
            web_url = self._settings.public_url or self.web_url
            message = await asyncio.to_thread(message_for, notice, web_url, self._store, self._logs)
            async with asyncio.timeout(_LONGEST_TRY):
                await _in_own_thread(partial(senders.send, notifier, delivery_id, message))
        except TimeoutError:
            return f"no answer within {_LONGEST_TRY:g} seconds"
        except senders.NotDelivered as error:
            return str(error)
        except Exception as error:  # One notice must not block the rest. The error's text may have the URL in it.
            return f"the server failed with {type(error).__name__}"
        return ""

    def _count_try(self, tried: Notifier, error: str) -> bool:
        """Returns False if the notifier has been removed meanwhile."""
        notifier = self._by_name.get(tried.name)
        if notifier is None or notifier.created_at != tried.created_at:
            return False
        if error and not notifier.failures:
            logger.warning("could not deliver a notice", extra={"notifier": notifier.name, "cause": error})
        if error:
            notifier = replace(notifier, failures=notifier.failures + 1)
        else:
            notifier = replace(notifier, failures=0, delivered=notifier.delivered + 1, delivered_at=time.time())
        self._by_name[notifier.name] = replace(notifier, last_error=error)
        return True


def _topic_of(name: str) -> Hashable:
    return NOTIFIERS, name


def _new_id() -> str:
    """Random, so that it differs from the ids of other servers, and from those before a restore."""
    return f"msg_{secrets.token_hex(16)}"


def _postponed(delivery: Delivery) -> Delivery:
    return delivery._replace(tries=delivery.tries + 1, due_at=time.time() + _delay_after(delivery.tries + 1))


def _delay_after(tries: int) -> float:
    return min(_FIRST_DELAY * 2.0 ** min(tries - 1, 32), _LONGEST_DELAY)


def _is_due(delivery: Delivery) -> bool:
    """A time that is further away than the delivery's delay also counts as due, since the clock has been set back."""
    return not 0 < delivery.due_at - time.time() <= _delay_after(delivery.tries)


async def _in_own_thread(work: Callable[[], object]) -> None:
    """In the loop's executor, dead receivers would hold the threads of queries, and a stop would wait for them."""
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()  # From now on, a cancel leaves it able to take its result.
    threading.Thread(target=run, name="notice", daemon=True).start()
    await asyncio.wrap_future(done)
