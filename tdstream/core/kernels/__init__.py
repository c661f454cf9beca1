"""The compiled loops. Only the models call them."""
