"""Read CSV and other delimited text, guessing the encoding, the delimiter and the header."""
