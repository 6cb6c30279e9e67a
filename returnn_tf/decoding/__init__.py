"""CTC decoding, and what it knows of words: lexicons, n-gram models and boosted phrases."""
