import select
import signal
import subprocess
import sys
import threading

from returnn_tf.base.stopping import STOP_SIGNALS
from returnn_tf.datasets.rasr.program import Program

PARENT = """
from returnn_tf.datasets.rasr.program import Program
program = Program(10)
program._start(["sleep", "60"])
print(flush=True)
input()
"""


def test_a_program_outlasts_stop_signals_and_the_thread_that_started_it():
    program = Program(10)
    starter = threading.Thread(target=program._start, args=(["sleep", "60"],))
    starter.start()
    starter.join()
    for number in (*STOP_SIGNALS, signal.SIGVTALRM):  # The first that is not ignored ends it.
        program._process.send_signal(number)
    assert program._process.wait(10) == -signal.SIGVTALRM
    program.stop()


def test_a_program_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n"
        parent.kill()
        # The program has inherited this pipe, so its end shows that both are gone.
        assert select.select([parent.stdout], [], [], 10)[0] and not parent.stdout.read()
