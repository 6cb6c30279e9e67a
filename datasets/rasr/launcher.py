"""A script that becomes a RASR program, after it has tied that program's life to its parent's.

    python launcher.py PARENT_PID ERROR_PIPE SIGNALS PROGRAM [ARGUMENT ...]

The program ignores SIGNALS, a list of numbers with commas. Schedulers send them to all processes of a job, and the
parent needs the program until it has saved its state. If the program cannot start, ERROR_PIPE gets the errno.

A `preexec_fn` could do the same, but would have to fork a process in which TensorFlow and BLAS are at work.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1  # of prctl(2)


def main(parent: str, error_pipe: str, signals: str, *command: str) -> None:
    ignored = [int(number) for number in signals.split(",")]
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":  # Elsewhere the program ends when it finds its pipes closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        sys.exit(1)
    os.set_inheritable(int(error_pipe), False)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(int(error_pipe), str(error.errno).encode())
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
