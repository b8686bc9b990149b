"""How much memory a job needs, how much is free, and how to split the rows to fit.

An algorithm lists what it holds as `stages`. `estimate` turns those counts into bytes, `free` asks
the system what is left, and `budget` compares the two and plans the parts.
"""
