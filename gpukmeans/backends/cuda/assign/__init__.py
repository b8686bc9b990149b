"""The assignment step: the nearest centre of each row. `routing` chooses the screen."""
