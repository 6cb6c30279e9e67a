"""Which sequences an epoch has, and in which order."""
