"""The nvprims partitioner, whose partitions nvFuser or another executor then runs."""
