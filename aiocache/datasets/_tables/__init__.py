"""Tables: Parquet, Arrow IPC, JSON Lines and CSV, read by row.

A *group* is a run of a file's rows that can only be decoded together: a row group, a few Arrow
batches, a few megabytes of plain text, or all of a compressed file. To the order it is a block. One
process of the machine *unpacks* it into the cache, as *pieces* in which each row is a *record* that
any worker can read by itself.

Only `parquet`, `arrow`, `arrow_rows` and `arrow_packing` import pyarrow.
"""
