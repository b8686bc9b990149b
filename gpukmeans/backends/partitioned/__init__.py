"""The protocol for rows in consecutive parts, which stream through a device or live on workers.

`rows` turns each operation into one `Request` to all parts, and merges their answers. A `part`
answers from its cache, or else from the request alone. `memory.budget` plans what it may cache.

`streamed` holds the parts in this process, and `dask_cluster` holds them on the workers of a Dask
cluster: `balancing` shares out the chunks, and `chunk_groups` runs on the workers. `dask_array` has
what all Dask input shares.
"""
