"""The order of samples: functions from a seed, an epoch and a position to an index. No I/O.

An epoch is a sequence of *positions*. Position `p` is sample `p // partitions` of partition
`p % partitions`, so any run of positions takes evenly from all partitions. A global batch is such a
run, and a checkpoint is a position.

Stored checkpoints depend on every number that is drawn here. Changing one needs a new state format.
"""
