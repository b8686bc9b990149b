"""Which device and which backend hold the rows of a job.

`selection` makes the choice, `devices` has the CPU and the GPU, and `diagnosis` describes them.
"""
