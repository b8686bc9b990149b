"""Read the user's files. `formats.open_reader` picks a `reader.Reader` for their format."""
