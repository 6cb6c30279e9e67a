"""The values of the config key `task`, and the files that they write."""
