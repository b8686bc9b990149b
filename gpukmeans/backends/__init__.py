"""Everything that touches all rows. `protocol` says what the algorithms may ask for."""
