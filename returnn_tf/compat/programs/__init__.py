"""For scripts that drive RETURNN themselves, in place of `rnn.py`."""
