"""The experiments beyond those of `rbmq bench`."""
