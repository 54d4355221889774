"""The `token` commands, and `user assign`."""

from typing import Annotated

import click

from batchctl import units
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import local_time, print_listing, report
from batchctl.client import values
from batchctl.client.errors import BatchctlError
from batchctl.v1 import token_service_pb2 as pb

TokenName = Annotated[str, Argument("NAME", help="The token's name, which is also the user of its jobs.")]
_ROLES = {pb.ROLE_READ_ONLY: "read-only", pb.ROLE_READ_WRITE: "read-write", pb.ROLE_ADMIN: "admin"}


def create(
    name: TokenName,
    read_only: Annotated[bool, Option("--read-only", help="Allow reading only.")] = False,
    admin: Annotated[bool, Option("--admin", help="Allow changing any job, and managing the server.")] = False,
    os_user: Annotated[str | None, Option("--os-user", metavar="USER", help="Run its jobs as this OS user.")] = None,
    trusted: Annotated[
        bool, Option("--trusted", help="Run its jobs as the server's user, who can read every secret.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Create a token, and print its secret. Unless it is read-only, it needs --os-user or --trusted."""
    if read_only and admin:
        raise click.UsageError("give either --read-only or --admin.")
    role = pb.ROLE_READ_WRITE
    if read_only:
        role = pb.ROLE_READ_ONLY
    elif admin:
        role = pb.ROLE_ADMIN
    request = pb.CreateTokenRequest(
        name=values.text(name), role=role, os_user=values.text(os_user or ""), trusted=trusted
    )
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.tokens.CreateToken, request)
    if not as_json:
        print(reply.secret)
    report(reply, as_json, f"made the {_ROLES[role]} token {name}. It is not shown again: put it in BATCHCTL_TOKEN.")


def ls(as_json: Json = False) -> None:
    """List the tokens."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.tokens.ListTokens, pb.ListTokensRequest())
    hint = "no tokens yet. Try: batchctl token create NAME --os-user USER"
    print_listing(reply, as_json, ("NAME", "ROLE", "OS USER", "CREATED"), map(_row_of, reply.tokens), if_empty=hint)


def _row_of(token: pb.Token) -> tuple[str, ...]:
    os_user = token.os_user or ("(trusted)" if token.trusted else "-")
    return token.name, _ROLES.get(token.role, str(token.role)), os_user, local_time(token.create_time)


def rm(name: TokenName, as_json: Json = False) -> None:
    """Revoke a token, pause its schedules and stop its notifiers. Its jobs, pools and services continue."""
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.tokens.DeleteToken, pb.DeleteTokenRequest(name=values.text(name)))
    report(reply, as_json, f"revoked {name}")


def assign(
    name: Annotated[str, Argument("NAME", help="The user, as `ls` and `token ls` show them.")],
    os_user: Annotated[
        str | None, Option("--os-user", metavar="USER", help="The OS user. Default: the one of that name.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Set the OS user of a user's token, jobs and pools, where they have none.

    `serve --run-as submitter` does not run them until they have one.
    """
    request = pb.AssignOsUserRequest(user=values.text(name), os_user=values.text(os_user or name))
    with CommandClient() as client:
        reply = client.call(lambda stubs: stubs.tokens.AssignOsUser, request)
    token = "the token and " if reply.token_assigned else ""
    jobs = units.count(reply.job_count, "job")
    report(reply, as_json, f"gave {token}{jobs} of {name} the OS user {request.os_user}")
    if reply.running:
        problem = f"{reply.running[0]} has running tasks, and still has no OS user."
        raise BatchctlError(f"{problem} Run this again when they have ended.")
