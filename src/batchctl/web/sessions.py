"""What a browser holds in place of a token.

Browsers send a cookie to every port of its host, so it must not be the token itself, with which code can be run.
A session is good for the dashboard only, outlives a restart, and ends with its token.
"""

import hmac

from batchctl.app.callers import Caller
from batchctl.app.tokens import Tokens, caller_of
from batchctl.store.tokens import Token


class Sessions:
    def __init__(self, tokens: Tokens, key: str) -> None:
        self._tokens = tokens
        self._key = key.encode()
        self.cookie = f"batchctl-{self._sign('cookie')[:8]}"  # Each home has its own, as several can share a host.

    def of(self, caller: Caller) -> str:
        token = self._tokens.named(caller.user)
        assert token  # The caller has just shown it.
        return self._session(token)

    def caller_with(self, session: str) -> Caller | None:
        token = self._tokens.named(session.rpartition(".")[0])
        if token and session.isascii() and hmac.compare_digest(session, self._session(token)):
            return caller_of(token)
        return None

    def _session(self, token: Token) -> str:
        return f"{token.name}.{self._sign(token.hash)}"

    def _sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256").hex()
