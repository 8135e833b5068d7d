"""Putting one answer together from several responses."""
