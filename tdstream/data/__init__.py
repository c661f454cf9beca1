"""Rows of experience: their columns, their checks, and the containers that hold arrays."""
