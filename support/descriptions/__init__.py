"""Making, storing and reading the descriptions of frames."""
