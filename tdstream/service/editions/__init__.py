"""Giving a model new editions while its stream runs."""
