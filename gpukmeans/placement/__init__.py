"""Which device and which backend hold the rows of a job."""
