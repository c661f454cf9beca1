"""Putting rows into a stream."""
