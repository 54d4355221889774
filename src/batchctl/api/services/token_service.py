"""`batchctl.v1.TokenService`: access tokens, and the OS users that they run jobs as."""

from batchctl.api.auth import Call, for_admins
from batchctl.api.responses import ROLES, role_from
from batchctl.app.app import App
from batchctl.core.model.principal import Role
from batchctl.spec.wire import time_to
from batchctl.store.tokens import Token
from batchctl.v1 import token_service_pb2 as pb

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["TokenService"]


class TokenService:
    def __init__(self, app: App) -> None:
        self._tokens = app.tokens
        self._users = app.users

    @for_admins
    async def CreateToken(self, request: pb.CreateTokenRequest, call: Call) -> pb.CreateTokenResponse:
        role = role_from(request.role)
        os_user = request.os_user or None
        token, secret = await self._tokens.create(request.name, role, os_user, request.trusted, call.by)
        return pb.CreateTokenResponse(token=_token_to(token), secret=secret)

    @for_admins
    async def ListTokens(self, request: pb.ListTokensRequest, call: Call) -> pb.ListTokensResponse:
        return pb.ListTokensResponse(tokens=map(_token_to, self._tokens.all()))

    @for_admins
    async def DeleteToken(self, request: pb.DeleteTokenRequest, call: Call) -> pb.DeleteTokenResponse:
        await self._tokens.revoke(request.name, call.by)
        return pb.DeleteTokenResponse()

    @for_admins
    async def AssignOsUser(self, request: pb.AssignOsUserRequest, call: Call) -> pb.AssignOsUserResponse:
        assigned = await self._users.assign(request.user, request.os_user, call.by)
        return pb.AssignOsUserResponse(
            token_assigned=assigned.has_token, job_count=assigned.jobs, running=assigned.running
        )


def _token_to(token: Token) -> pb.Token:
    return pb.Token(
        name=token.name,
        role=ROLES[token.role],
        create_time=time_to(token.created_at),
        os_user=token.os_user or "",
        trusted=token.os_user is None and token.role > Role.READ_ONLY,
    )
