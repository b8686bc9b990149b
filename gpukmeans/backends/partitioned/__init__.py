"""The protocol over consecutive parts: chunks that stream through a device, or Dask's workers.

`rows` turns each operation into one `Visit` to all parts, and merges their answers. A `part`
answers from what it has kept, or else from the visit alone. `budget` says what each part may keep.
`streamed` holds parts in this process, `cluster` holds them on workers, and `lazy` has what is
common to all Dask input.
"""
