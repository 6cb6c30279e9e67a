import time

from returnn_tf.base.log import terminal_logging
from returnn_tf.engine.reporting.progress import Progress


def test_a_pipe_gets_a_plain_line_every_half_minute(monkeypatch, capsys):
    clock = iter([0, 20, 40, 50])
    with terminal_logging(), monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(clock))
        with Progress("epoch 1 train", lambda: "score 1.5") as progress:
            for fraction in (0.1, 0.25, 0.3):
                progress.advance(100, fraction)
    assert capsys.readouterr().out == "epoch 1 train, step 2 (25%): score 1.5, 5 seqs/s, 0:02:00 left\n"
