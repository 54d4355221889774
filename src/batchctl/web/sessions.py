"""What a browser holds in place of a token.

Browsers send a cookie to every port of its host, so it must not be the token itself, with which code can be run.
A session is good for the dashboard only, outlives a restart, and ends with its token.
"""

import hmac

from batchctl.app.callers import Caller
from batchctl.app.tokens import Tokens
from batchctl.store.tokens import Token


class Sessions:
    def __init__(self, tokens: Tokens, key: str) -> None:
        self._tokens = tokens
        self._key = key.encode()
        self.cookie = f"batchctl-{self._sign('cookie')[:8]}"  # Each home has its own, as several can share a host.

    def of(self, caller: Caller) -> str:
        return next(self._session(token) for token in self._tokens.all() if token.name == caller.user)

    def caller_with(self, session: str) -> Caller | None:
        name = session.rpartition(".")[0]
        for token in self._tokens.all():
            if token.name == name and session.isascii() and hmac.compare_digest(session, self._session(token)):
                return Caller(token.name, token.role, has_token=True)
        return None

    def _session(self, token: Token) -> str:
        return f"{token.name}.{self._sign(token.hash)}"

    def _sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256").hex()
