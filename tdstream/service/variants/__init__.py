"""Giving a model new variants while its stream runs."""
