"""The layer back end: each primitive call adds an entry to a layer dict, which is built at once."""
