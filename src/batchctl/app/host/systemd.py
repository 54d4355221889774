"""Whether systemd or another service manager runs this server, and the commands that start it there."""

import os
import pwd
import re
import shlex
import sys
from pathlib import Path

from batchctl.home import Home

_UNIT_DIRECTORIES = ("/etc/systemd/system", "/usr/lib/systemd/system")
_USER_UNIT_DIRECTORIES = ("~/.config/systemd/user", "/etc/systemd/user")
_LINGERING_USERS = Path("/var/lib/systemd/linger")


def how_to_start(is_service: bool) -> str:
    """How to start this server again, if a service manager runs it. It is kept in `Home.service`."""
    if _is_run_by_systemd():
        cgroups = Path("/proc/self/cgroup").read_text(errors="replace")
        *outer, unit = re.findall(r"[^/\n]+\.service\b", cgroups) or ["batchctl"]
        user_flag = "--user " if outer else ""  # A user's units lie inside another, user@UID.service.
        return f"Start it with `systemctl {user_flag}start {unit}`."
    return "Start its service or container." if is_service or os.getpid() == 1 else ""


def how_to_start_at_boot(home: Home) -> str:
    """How to have this server started after a reboot. Empty if a service manager seems to do that already."""
    if not home.service.exists():
        serve = shlex.join([sys.executable, "-m", "batchctl", "serve", "--service", "--home", str(home.path)])
        return f"Run `batchctl serve` from an enabled systemd unit, or add this with `crontab -e`: @reboot {serve}"
    if not (command := re.search(r"`systemctl (--user )?start ([^`]+)`", home.service.read_text(errors="replace"))):
        return ""
    user_flag = command[1] or ""
    unit = command[2]
    directories = [Path(path).expanduser() for path in (_USER_UNIT_DIRECTORIES if user_flag else _UNIT_DIRECTORIES)]
    if not any((wants / unit).is_symlink() for directory in directories for wants in directory.glob("*.wants")):
        return f"Run `systemctl {user_flag}enable {unit}`."
    if user_flag and not (_LINGERING_USERS / (user := pwd.getpwuid(os.geteuid()).pw_name)).exists():
        return f"Run `loginctl enable-linger {user}`, so that it starts without a login."
    return ""


def _is_run_by_systemd() -> bool:
    """Desktop terminals and CI runners are units too, and their shells inherit the variables that systemd sets."""
    if main_pid := os.getenv("SYSTEMD_EXEC_PID"):  # since systemd 248
        return main_pid in (str(os.getpid()), str(os.getppid()))  # The parent may be a wrapper, such as `uv run`.
    if not (invocation := os.getenv("INVOCATION_ID")):
        return False
    try:
        return os.fsencode(invocation) not in Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:  # The parent is systemd itself, which runs as root.
        return True
