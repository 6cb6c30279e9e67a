"""The base classes of datasets, and how a config's description becomes one."""
