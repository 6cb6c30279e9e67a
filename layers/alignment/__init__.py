"""Alignments, automata and edit distances."""
