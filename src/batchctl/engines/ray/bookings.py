"""Gets each slot what it needs: room in Ray, an agent, and the working directory. Then it sends the attempts."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from ray.exceptions import RayError

from batchctl.core.records import AttemptId, Failure, FailureKind
from batchctl.core.reports import Ended, Placed, Report, Unstarted
from batchctl.engines import gangs
from batchctl.engines.engine import GPUS_VARIABLE, Assignment, Launch, by_worker
from batchctl.engines.local.messages import start_message
from batchctl.engines.ray.agents import Agents, Faulty, Gone
from batchctl.engines.ray.link import Link
from batchctl.engines.ray.node import wire
from batchctl.engines.ray.reservations import Berth, NoRoom, Reservation, Reservations
from batchctl.engines.ray.shipping import Shipping
from batchctl.engines.ray.survey import Site, Survey
from batchctl.runner.protocol import LogLimits
from batchctl.runner.staging import make_directory

_GIVE_BACK_DELAY = 0.5  # so that the ledger hears what is in the way before it tries again


@dataclass(eq=False, slots=True)
class _Booking:
    """One slot, or all those of a gang."""

    key: tuple[int, int]
    launch: Launch
    waiting: dict[AttemptId, Assignment]
    sites: list[Site] = field(default_factory=list)
    reservation: Reservation | None = None
    links: list[Link] = field(default_factory=list)  # once all are ready


@dataclass(frozen=True, slots=True)
class Desk:
    """What bookings need of the driver."""

    log_limits: LogLimits
    on_report: Callable[[Report], None]
    shipping: Shipping
    spawn: Callable[[Any], Any]


class Bookings:
    def __init__(self, survey: Survey, reservations: Reservations, agents: Agents, desk: Desk) -> None:
        self.links: dict[AttemptId, Link] = {}  # of the attempts that were handed over, until they are acknowledged
        self.users: dict[str, set[AttemptId]] = {}  # of each reservation
        self._survey = survey
        self._reservations = reservations
        self._agents = agents
        self._desk = desk
        self._by_slot: dict[tuple[int, int], _Booking] = {}
        self._waiting: dict[AttemptId, _Booking] = {}
        self._holding: dict[AttemptId, tuple[str, _Booking | None]] = {}  # each one's reservation

    def awaited_sites(self) -> set[Site]:
        return {site for booking in self._waiting.values() for site in booking.sites}

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        if workers := by_worker(assignments):
            for worker, own in workers.items():
                self._feed(worker, launch, own)
            return
        touched = {}
        for assignment in assignments:
            key = assignment.attempt_id.job_id, (assignments[0] if launch.is_gang else assignment).slot.number
            if (booking := self._by_slot.get(key)) is None:
                booking = self._by_slot[key] = _Booking(key, launch, {})
                self._desk.spawn(self._prepare(booking))
            booking.waiting[assignment.attempt_id] = assignment
            self._waiting[assignment.attempt_id] = touched[key] = booking
        for booking in touched.values():
            if booking.links:
                self._hand_over(booking, [list(booking.waiting.values())])

    def withdraw(self, attempt_id: AttemptId) -> None:
        """Gives back an attempt that has not been handed over, with the rest of its gang."""
        if booking := self._waiting.get(attempt_id):
            self._turn_away(booking, list(booking.waiting) if booking.launch.is_gang else [attempt_id], None)

    def withdraw_all(self) -> None:
        for attempt_id in list(self._waiting):
            self.withdraw(attempt_id)

    def adopt(self, link: Link, attempt_id: AttemptId, tag: wire.Tag) -> None:
        self.links[attempt_id] = link
        if tag["reservation"]:
            self._hold(attempt_id, tag["reservation"], None)
            self._tell_place(attempt_id, Berth(link.site, tuple(tag["gpus"])))

    def on_left(self, attempt_id: AttemptId) -> None:
        if attempt_id in self._holding:
            name, booking = self._holding.pop(attempt_id)
            self.users[name].remove(attempt_id)
            if not self.users[name]:
                del self.users[name]
                self._reservations.give_back(name)
                if booking:
                    self._forget(booking)

    async def _prepare(self, booking: _Booking) -> None:
        failure = None
        try:
            groups = await self._get_ready(booking)
        except Faulty as fault:
            failure = Failure(FailureKind.COULD_NOT_START, str(fault))
        except (NoRoom, Gone, RayError):
            await asyncio.sleep(_GIVE_BACK_DELAY)
        else:
            if booking.waiting:
                self._hand_over(booking, groups)
                return
        self._turn_away(booking, list(booking.waiting), failure)
        if booking.reservation:
            self._reservations.give_back(booking.reservation.name)

    async def _get_ready(self, booking: _Booking) -> list[list[Assignment]]:
        """Returns the assignments for each berth."""
        launch, first = booking.launch, list(booking.waiting.values())
        wished = [self._survey.by_name.get(one.slot.node) for one in (first if launch.is_gang else first[:1])]
        if not wished or None in wished:
            raise NoRoom
        booking.sites = list(filter(None, wished))
        booking.reservation = await self._reservations.reserve(launch.shape, booking.sites, launch.is_pinned)
        if not booking.waiting:
            return []
        berths = booking.reservation.berths
        booking.sites = [berth.site for berth in berths]
        for assignment, berth in zip(list(booking.waiting.values()), berths, strict=False):
            if (berth.site.name, berth.gpus) != (assignment.slot.node, assignment.slot.gpus):
                self._tell_place(assignment.attempt_id, berth)

        sites = list(dict.fromkeys(booking.sites))
        links = dict(zip(sites, await asyncio.gather(*(self._furnish(site, booking) for site in sites)), strict=True))
        port = await links[sites[0]].actor.free_port.remote() if launch.is_gang else 0
        if not all(link.is_ready.is_set() for link in links.values()):
            raise Gone
        booking.links, waiting = [links[site] for site in booking.sites], list(booking.waiting.values())
        if launch.is_gang and waiting:
            return [[one] for one in gangs.introduce(waiting, [site.address for site in booking.sites], port)]
        return [waiting]

    async def _furnish(self, site: Site, booking: _Booking) -> Link:
        link = await self._agents.on(site)
        if (snapshot := booking.launch.snapshot) and (copy := _copy_of(booking)):
            await self._desk.shipping.make_copy(link, copy, snapshot)
        return link

    def _hand_over(self, booking: _Booking, groups: list[list[Assignment]]) -> None:
        reservation = booking.reservation
        assert reservation
        for assignments, berth, link in zip(groups, reservation.berths, booking.links, strict=True):
            tag = wire.Tag(reservation=reservation.name, gpus=list(berth.gpus))
            self._send(link, booking.launch, [_with_gpus(one, berth) for one in assignments], tag, _copy_of(booking))
            for one in assignments:
                del booking.waiting[one.attempt_id], self._waiting[one.attempt_id]
                self._hold(one.attempt_id, reservation.name, booking)

    def _feed(self, worker: AttemptId, launch: Launch, assignments: list[Assignment]) -> None:
        if worker in self._holding:
            self._send(self.links[worker], launch, assignments, wire.Tag(reservation="", gpus=[]), copy=None)
        else:
            for assignment in assignments:
                self._desk.on_report(Unstarted(assignment.attempt_id))

    def _send(self, link: Link, launch: Launch, assignments: list[Assignment], tag: wire.Tag, copy: str | None) -> None:
        if launch.output_dir:
            with suppress(OSError):  # The node will say that it cannot see it.
                make_directory(launch.output_dir, launch.umask)
        start = start_message(launch, assignments, self._desk.log_limits)
        inputs = [one["id"] for one in start["assignments"] if _is_path(one["identity"].get("BATCH_INPUT", ""))]
        attempt_ids = [one.attempt_id for one in assignments]
        link.hand_over(wire.Errand(type="errand", start=start, tag=tag, copy=copy, inputs=inputs), attempt_ids)
        self.links.update(dict.fromkeys(attempt_ids, link))

    def _hold(self, attempt_id: AttemptId, reservation: str, booking: _Booking | None) -> None:
        self._holding[attempt_id] = reservation, booking
        self.users.setdefault(reservation, set()).add(attempt_id)

    def _tell_place(self, attempt_id: AttemptId, berth: Berth) -> None:
        self._survey.note_gpus(berth.site, berth.gpus)
        self._desk.on_report(Placed(attempt_id, berth.site.name, berth.gpus))

    def _turn_away(self, booking: _Booking, attempt_ids: list[AttemptId], failure: Failure | None) -> None:
        for attempt_id in attempt_ids:
            del booking.waiting[attempt_id], self._waiting[attempt_id]
            self._desk.on_report(Ended(attempt_id, time.time(), failure=failure) if failure else Unstarted(attempt_id))
        if not booking.waiting:
            self._forget(booking)

    def _forget(self, booking: _Booking) -> None:
        if self._by_slot.get(booking.key) is booking:
            del self._by_slot[booking.key]


def _copy_of(booking: _Booking) -> str | None:
    return booking.launch.snapshot and f"{booking.key[0]}-{booking.launch.snapshot[:12]}"


def _with_gpus(assignment: Assignment, berth: Berth) -> Assignment:
    if not berth.site.gpu_count:
        return assignment
    return replace(assignment, identity=assignment.identity | {GPUS_VARIABLE: ",".join(berth.gpus)})


def _is_path(text: str) -> bool:
    return text.startswith("/") and os.path.lexists(text)
