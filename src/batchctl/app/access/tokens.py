"""Makes, checks and revokes tokens."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from batchctl import durable, os_users
from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.principals import account_of, own_user
from batchctl.core.controllers import schedules
from batchctl.core.model.principal import Owner, Principal, Role
from batchctl.errors import AlreadyExists, Forbidden, Invalid, NotFound, Unauthenticated, quoted
from batchctl.home import Home
from batchctl.spec import checks
from batchctl.store.tokens import Token, TokenTable

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_REVOKED = "the token has been revoked."


class Tokens:
    def __init__(self, commits: CommitLoop, table: TokenTable, home: Home, needs_os_users: bool) -> None:
        """With `needs_os_users`, a token that has no OS user may neither submit nor read other users' jobs."""
        self._needs_os_users = needs_os_users
        self._home = home
        self._commits = commits
        self._table = table
        revoked, stored = revoked_in(home), table.all()
        self._by_hash = {token.hash: token for token in stored if token.hash not in revoked}
        self._partly_revoked = [token for token in stored if token.hash in revoked]
        self._open_calls: dict[str, dict[asyncio.Timeout, asyncio.Task[Any] | None]] = defaultdict(dict)
        self._changing = asyncio.Lock()

    async def open(self) -> None:
        """Finishes the revocations that a crash interrupted, or that a database copied back by hand has undone."""
        for token in self._partly_revoked:
            await self._finish_revoking(token)

    def all(self) -> list[Token]:
        return sorted(self._by_hash.values(), key=lambda token: token.name)

    def named(self, name: str) -> Token | None:
        return next((token for token in self._by_hash.values() if token.name == name), None)

    def hash_behind(self, caller: Principal) -> str:
        """The hash of the token whose rights the caller has, as its bearer or as a task of its job. Empty if none.

        Raises Unauthenticated if the caller's token has been revoked since the call was admitted.
        """
        token = self.named(caller.user)
        if token is None and caller.has_token:
            raise Unauthenticated(_REVOKED)
        is_os_user = not caller.has_token and caller.user == caller.account.name
        return token.hash if token and not is_os_user else ""

    def is_revoked(self, token_hash: str) -> bool:
        return bool(token_hash) and token_hash not in self._by_hash

    def check_not_revoked(self, token_hash: str) -> None:
        """For the moment of a commit. A revocation cancels the token's calls, but one may commit before it notices."""
        if self.is_revoked(token_hash):
            raise Unauthenticated(_REVOKED)

    def principal_with(self, secret: str) -> Principal:
        if token := self._by_hash.get(hash_of(secret)):
            return self.principal_of(token)
        raise Unauthenticated(
            "that token is unknown or revoked. An administrator makes one with `batchctl token create`."
        )

    def principal_of(self, token: Token) -> Principal:
        return self.principal_for(token.name, token.role, token.os_user)

    def principal_for(self, user: str, role: Role, os_user: str | None) -> Principal:
        """Raises Forbidden if this server needs an OS user for that role, and there is none."""
        if self._needs_os_users and os_user is None and role > Role.READ_ONLY:
            raise Forbidden(
                f"{quoted(user)} has no OS user, and this server runs each job as its submitter. "
                f"An administrator names one with `batchctl user assign {user} --os-user USER`."
            )
        is_trusted = os_user is None and not self._needs_os_users
        return Principal(user, role, account_of(os_user), has_token=True, os_user=os_user, is_trusted=is_trusted)

    def note_assigned(self, name: str, os_user: str) -> bool:
        """Updates memory after `TokenTable.assign`. Returns whether there was such a token."""
        if (token := self.named(name)) is None or token.os_user:
            return False
        self._by_hash[token.hash] = replace(token, os_user=os_user)
        self._end_calls(name)  # Its open calls still have the rights that it had without an OS user.
        return True

    async def until_revoked(self, caller: Principal, call: Awaitable[_Result]) -> _Result:
        """Awaits the call, and cancels it if the caller's token is revoked meanwhile."""
        end = asyncio.timeout(None)
        self._open_calls[caller.user][end] = asyncio.current_task()
        try:
            async with end:
                return await call
        except TimeoutError:
            if end.expired():
                raise Unauthenticated(_REVOKED) from None
            raise
        finally:
            self._open_calls[caller.user].pop(end, None)

    async def create(
        self, name: str, role: Role, os_user: str | None, is_trusted: bool, by: Principal
    ) -> tuple[Token, str]:
        """Returns the token and its secret."""
        checks.check_name("name", name)
        self._check_os_user(role, os_user, is_trusted)
        secret = f"bctl_{secrets.token_hex(32)}"
        token = Token(name, hash_of(secret), role, time.time(), os_user)
        # Memory must follow the store, even if the caller hangs up.
        await uninterrupted(self._add(token, by, self.hash_behind(by)))
        return token, secret

    async def revoke(self, name: str, by: Principal) -> None:
        """Also pauses the token's schedules, and its notifiers stop. Its jobs, pools and services go on."""
        await uninterrupted(self._remove(name, by, revoking_call=asyncio.current_task()))

    def _check_os_user(self, role: Role, os_user: str | None, is_trusted: bool) -> None:
        both = "os_user", "trusted"
        if os_user and is_trusted:
            raise Invalid("", "give either `os_user` or `trusted`.", mentions=both)
        if os_user:
            os_users.other(os_user)
        elif self._needs_os_users and (is_trusted or role > Role.READ_ONLY):
            problem = "a token needs an OS user on this server, which runs each job as its submitter. Give `os_user`."
            raise Invalid("", f"{problem} `trusted` would run code as root: for that, name root.", mentions=both)
        elif role > Role.READ_ONLY and not is_trusted:
            raise Invalid(
                "",
                "a token that may submit runs code. Give `os_user` to run its jobs as that OS user, or `trusted` to "
                f"run them as {own_user().user}, who can read every secret and is an administrator.",
                mentions=both,
            )

    async def _add(self, token: Token, by: Principal, callers_hash: str) -> None:
        async with self._changing:
            self.check_not_revoked(callers_hash)
            if self.named(token.name):
                raise AlreadyExists(
                    f"there is a token {token.name} already. Revoke it, or choose another name.", field="name"
                )
            await self._commits.write(self._table.add, token)
            self._by_hash[token.hash] = token
        logger.info("made a token", extra={"token": token.name, "role": token.role.name, "by": by.user})

    async def _remove(self, name: str, by: Principal, revoking_call: asyncio.Task[Any] | None) -> None:
        async with self._changing:
            if (token := self.named(name)) is None:
                raise NotFound(f"there is no token {quoted(name)}. `batchctl token ls` lists them.", field="name")
            await asyncio.to_thread(note_revoked, self._home, [token.hash])
            del self._by_hash[token.hash]  # Before the pause, or the token could resume its schedules.
            self._end_calls(name, but=revoking_call)
            try:
                await self._finish_revoking(token)
            except Exception:
                self._by_hash[token.hash] = token  # It is listed until another try succeeds.
                raise
        logger.info("revoked a token", extra={"token": name, "by": by.user})

    async def _finish_revoking(self, token: Token) -> None:
        """The row goes last, so that a server which finds it after a crash still pauses the schedules."""
        if token.role > Role.READ_ONLY:
            owner = Owner(token.name, token.os_user)
            await self._commits.apply(lambda state, now: schedules.on_token_revoked(state, owner, now))
        await self._commits.write(self._table.remove, token.name)

    def _end_calls(self, name: str, but: asyncio.Task[Any] | None = None) -> None:
        for end, task in self._open_calls.pop(name, {}).items():
            if task is not but:
                end.reschedule(0)


def revoked_in(home: Home) -> set[str]:
    """The hashes of all tokens that were ever revoked there."""
    return set(home.revoked_tokens.read_text(errors="replace").split()) if home.revoked_tokens.exists() else set()


def remove_revoked(table: TokenTable, home: Home) -> list[str]:
    """Removes the revoked tokens from the table, and returns their names. No commit loop may be running."""
    revoked = revoked_in(home)
    names = sorted(token.name for token in table.all() if token.hash in revoked)
    for name in names:
        table.remove(name)
    return names


def note_revoked(home: Home, hashes: Iterable[str]) -> None:
    """Appends the hashes to the home's file of revoked tokens, and blocks until they are on disk."""
    with open(home.revoked_tokens, "a") as file:
        file.writelines(f"\n{one}" for one in hashes)  # The newline comes first, as the last write may be torn.
        durable.flush(file)
    durable.sync(home.path)


def hash_of(secret: str) -> str:
    # A secret has 256 random bits, so it needs no salt and no slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
