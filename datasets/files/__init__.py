"""Small files that describe a corpus, and access to large ones."""
