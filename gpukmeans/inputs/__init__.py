"""Check the caller's arguments and convert them to arrays, and convert results back."""
