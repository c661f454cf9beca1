"""Solving models, publishing their estimates, and reading those back."""
