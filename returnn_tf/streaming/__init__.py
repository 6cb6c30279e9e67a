"""Run a model that looks only a bounded way ahead on a recording that comes in pieces."""
