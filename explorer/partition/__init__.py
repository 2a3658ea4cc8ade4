"""From a primitive graph and rules to partitions, with a record of every decision."""
