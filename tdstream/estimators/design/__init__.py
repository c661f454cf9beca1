"""Designing a model from a sample: its features, λ and ridges."""
