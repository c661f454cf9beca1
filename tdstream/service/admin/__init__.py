"""Creating, changing, reporting on and backing up streams."""
