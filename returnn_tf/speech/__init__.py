"""From recordings to transcripts with times."""
