"""Finds the credentials for a bucket in a job's variables and in its user's files.

Left to itself, obstore reads none of AWS's files, and asks the machine's metadata service whenever it finds nothing
else. That would give the server's role to every user. So a store is opened only once its credentials are known.
"""

import json
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypedDict

from batchctl.buckets import BucketError
from batchctl.errors import quoted

INSTANCE_ROLE_VARIABLE = "BATCHCTL_INSTANCE_ROLE"
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_PROCESS_TIMEOUT = 60
_GCLOUD_FILE = ".config/gcloud/application_default_credentials.json"

# Where a job's credentials may come from. Each scope includes the one before.
#   variables   its own. For the holder of a token, whose jobs run as the server's OS user.
#   files       and those that its OS user can read. For a job that runs as its submitter.
#   machine     and the role of the machine. For the server's own user.
Scope = Literal["variables", "files", "machine"]

# These lead obstore to a file, a program or a service that holds credentials.
_OF_FILES = (
    *("HOME", "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AZURE_FEDERATED_TOKEN_FILE", "AZURE_USE_AZURE_CLI"),
)
_OF_THE_MACHINE = (
    *(INSTANCE_ROLE_VARIABLE, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    "AZURE_CREDENTIAL_TYPE",
)
_HIDDEN: dict[Scope, tuple[str, ...]] = {"variables": _OF_FILES + _OF_THE_MACHINE, "files": _OF_THE_MACHINE}
# By scheme, the sets of variables from which obstore gets credentials by itself. Errors suggest the first.
_SUFFICIENT: dict[str, list[tuple[str, ...]]] = {
    "s3": [
        KEY_VARIABLES,
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
    "gs": [("GOOGLE_SERVICE_ACCOUNT_KEY",), ("GOOGLE_SERVICE_ACCOUNT",), ("GOOGLE_APPLICATION_CREDENTIALS",)],
    "az": [
        ("AZURE_STORAGE_ACCOUNT_KEY",),
        ("AZURE_STORAGE_SAS_KEY",),
        ("AZURE_STORAGE_TOKEN",),
        ("AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"),
        ("AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_TENANT_ID"),
    ],
}
_UNSIGNED = {"s3": "AWS_SKIP_SIGNATURE", "gs": "GOOGLE_SKIP_SIGNATURE", "az": "AZURE_SKIP_SIGNATURE"}


class Access(TypedDict):
    """A job's variables, and where else its credentials may come from."""

    env: dict[str, str]
    scope: Scope


def adopt(access: Access) -> None:
    """Replaces this process's variables, which obstore reads and which may be the server's, with the job's."""
    os.environ.clear()
    os.environ.update(_visible(access))


def options_for(scheme: str, access: Access) -> dict[str, Any]:
    """The arguments of obstore's store. Raises BucketError if there are no credentials."""
    env = _visible(access)
    profile = _profile(env) if scheme == "s3" else {}
    options: dict[str, Any] = _location(env, profile) if scheme == "s3" else {}
    if _is_on(env, _UNSIGNED[scheme]):
        return options | {"skip_signature": True}
    if scheme == "s3" and (provider := _aws_provider(env, profile)):
        return options | {"credential_provider": provider}
    has_login = scheme == "gs" and "HOME" in env and os.path.isfile(f"{env['HOME']}/{_GCLOUD_FILE}")
    if any(map(set(env).issuperset, _SUFFICIENT[scheme])) or has_login or _is_on(env, INSTANCE_ROLE_VARIABLE):
        return options
    secrets = " and ".join(_SUFFICIENT[scheme][0])
    advice = f"Give the job {secrets} as secrets, or set {_UNSIGNED[scheme]}=true for a public bucket"
    if access["scope"] == "machine":
        advice += f", or {INSTANCE_ROLE_VARIABLE}=true for the role of this machine"
    raise BucketError(f"there are no credentials for {scheme}://. {advice}")


def check_are_set_here(scheme: str, access: Access) -> None:
    """Refuses credentials that only the job has. obstore reads this process's, and a client cannot `adopt`."""
    for name in (name for names in _SUFFICIENT[scheme] for name in names):
        if name in (env := _visible(access)) and os.environ.get(name) != env[name]:
            raise BucketError(f"{name} is set only for the job. Set it here too, or list when the job starts")


def location_variables(access: Access) -> dict[str, str]:
    """The variables that say which service `s3://` stands for. They hold no secret."""
    env = _visible(access)
    location = _location(env, _profile(env))
    names = {"AWS_ENDPOINT_URL": "aws_endpoint_url_s3", "AWS_REGION": "region"}
    unsigned = {_UNSIGNED["s3"]: "true"} if _is_on(env, _UNSIGNED["s3"]) else {}
    return unsigned | {name: location[option] for name, option in names.items() if option in location}


def _visible(access: Access) -> dict[str, str]:
    hidden = _HIDDEN.get(access["scope"], ())
    return {name: value for name, value in access["env"].items() if value and name.upper() not in hidden}


def _is_on(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("1", "true", "yes", "on")


def _location(env: Mapping[str, str], profile: Mapping[str, str]) -> dict[str, str]:
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or env.get("AWS_ENDPOINT")
    found = {
        "aws_endpoint_url_s3": endpoint or profile.get("endpoint_url"),
        "region": env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or profile.get("region"),
    }
    return {option: value for option, value in found.items() if value}


def _profile(env: Mapping[str, str]) -> dict[str, str]:
    """The settings of the chosen profile in AWS's two files."""
    import configparser

    name = env.get("AWS_PROFILE", "default")
    home = env.get("HOME")
    places = (
        (env.get("AWS_CONFIG_FILE", home and f"{home}/.aws/config"), (f"profile {name}", name)),
        (env.get("AWS_SHARED_CREDENTIALS_FILE", home and f"{home}/.aws/credentials"), (name,)),
    )
    settings: dict[str, str] = {}
    for path, sections in places:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path if path and os.path.isfile(path) else [], encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its message would quote a line, which may hold a key.
            raise BucketError(f"{quoted(str(path))} is not in AWS's format. Correct it") from None
        for section in filter(parser.has_section, sections):
            settings.update(parser[section])
    return settings


def _aws_provider(env: Mapping[str, str], profile: Mapping[str, str]) -> Callable[[], dict[str, Any]] | None:
    if all(name in env for name in KEY_VARIABLES):
        return partial(_credential, *map(env.get, (*KEY_VARIABLES, "AWS_SESSION_TOKEN")))
    if "role_arn" in profile or any(setting.startswith("sso_") for setting in profile):
        command = f"aws configure export-credentials --profile {env.get('AWS_PROFILE', 'default')}"
        problem = "the AWS profile signs in or assumes a role, which only AWS's tools can do"
        raise BucketError(f"{problem}. Use a profile that has `credential_process = {command}`")
    if all(name.lower() in profile for name in KEY_VARIABLES):
        return partial(_credential, *(profile.get(name.lower()) for name in (*KEY_VARIABLES, "AWS_SESSION_TOKEN")))
    if command := profile.get("credential_process", ""):
        return partial(_from_process, command, env)
    if "AWS_PROFILE" in env and not profile:
        raise BucketError(f"there is no AWS profile {quoted(env['AWS_PROFILE'])}. Add it, or change AWS_PROFILE")
    return None


def _credential(key: str | None, secret: str | None, token: str | None, expiry: str | None = None) -> dict[str, Any]:
    """The credentials as obstore takes them. They are stripped, as one from a file often ends in a newline."""
    key, secret, token = (one and one.strip() for one in (key, secret, token))
    expires_at = datetime.fromisoformat(expiry) if expiry else None
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expires_at}


def _from_process(command: str, env: Mapping[str, str]) -> dict[str, Any]:
    """obstore calls this again before the credentials expire."""
    try:
        output = subprocess.check_output(shlex.split(command), env=env, timeout=_PROCESS_TIMEOUT)
        found = json.loads(output)
        keys = found["AccessKeyId"], found["SecretAccessKey"]
        return _credential(*keys, found.get("SessionToken"), found.get("Expiration"))
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        raise BucketError("the profile's credential_process gave no credentials. Run it to see why") from None
