import re


def least_limit(job):
    """The smallest `memory_limit` that `job(limit)` accepts, by its own refusals."""
    limit = 1
    for _ in range(4):  # on a cluster the client asks first, and then each worker
        try:
            job(limit)
        except MemoryError as refusal:
            limit = int(re.search(r"at least ([\d,]+) bytes", str(refusal))[1].replace(",", ""))
        else:
            break
    return limit
