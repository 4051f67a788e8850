"""With this folder on its path, an interpreter shows vllm-compat's own modules a Windows.

Libraries still see the real system, since they have Windows code of their own that cannot run here.
"""

import builtins
import errno
import ntpath
import os
import pathlib
import re
import select
import signal
import subprocess
import sys
import tempfile

MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")
OF_OS = re.compile(
    r"fork.*|get(e?[ug]id|pg.*|sid|loadavg)|set(sid|pg.*)|killpg|sched_.*|nice|sysconf|uname"
    r"|statvfs|mkfifo|p(read|write)|wait[34]|WNOHANG|register_at_fork|O_(NONBLOCK|NOFOLLOW)"
)
OF_SIGNAL = re.compile(r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM)$)[A-Z0-9]+|alarm|setitimer|pthread_.*")
held = set()


class View:
    """A module without some names, and with others changed."""

    def __init__(self, module, hidden=None, **changed):
        vars(self).update(changed, _module=module, _hidden=hidden)

    def __getattr__(self, name):
        if self._hidden and self._hidden.fullmatch(name):
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)


def only_sockets(*arguments):
    raise OSError(errno.ENOTSOCK, "Windows can select only sockets")


def run(*arguments, preexec_fn=None, **options):
    if preexec_fn:
        raise ValueError("Windows has no preexec_fn")
    return subprocess.run(*arguments, **options)


def named_temporary_file(*arguments, **options):
    file = tempfile.NamedTemporaryFile(*arguments, **options)  # noqa: SIM115
    if options.get("delete", True):
        held.add(file.name)
    return file


def check_name(event, arguments):
    if event in ("open", "os.mkdir") and not isinstance(arguments[0], int):
        name = os.fsdecode(arguments[0])
        if name in held:
            raise PermissionError(errno.EACCES, "Windows opens a temporary file only once", name)
        if re.search(r'[<>:"|?*]', name):
            raise OSError(errno.EINVAL, "Windows has no such names", name)


def is_ours(scope):
    return (scope or {}).get("__name__", "").startswith("vllm_compat")


def write_text(path, data, encoding=None, errors=None, newline=None, real=pathlib.Path.write_text):
    if is_ours(sys._getframe(1).f_globals):
        encoding, newline = encoding or "cp1252", newline or "\r\n"
    return real(path, data, encoding, errors, newline)


def read_text(path, encoding=None, errors=None, real=pathlib.Path.read_text):
    if is_ours(sys._getframe(1).f_globals):
        encoding = encoding or "cp1252"
    return real(path, encoding, errors)


VIEWS = {
    "os": View(os, OF_OS, name="nt", sep="\\", path=View(os.path, relpath=ntpath.relpath)),
    "select": View(select, re.compile("e?poll"), select=only_sockets),
    "signal": View(signal, OF_SIGNAL),
    "subprocess": View(subprocess, run=run),
    "sys": View(sys, platform="win32"),
    "tempfile": View(tempfile, NamedTemporaryFile=named_temporary_file),
}


def import_module(name, scope=None, names=None, fromlist=(), level=0, real=builtins.__import__):
    if is_ours(scope) and not level:
        if name in MODULES:
            raise ModuleNotFoundError(f"Windows has no {name}", name=name)
        if name in VIEWS:
            return VIEWS[name]
    return real(name, scope, names, fromlist, level)


builtins.__import__ = import_module
pathlib.Path.write_text, pathlib.Path.read_text = write_text, read_text
sys.addaudithook(check_name)
