"""Branches, closed loops and masked computation."""
