"""`serve_matches`: matching as a standing service, after StreamHub and E-SilboPS.

`cuts` is the query's source, and says which messages of both logs make a batch. On the driver,
`service` runs each batch: `changes` reads and compiles the subscriptions, `store` keeps them in the
checkpoint, and `placement` deals them to slices. On the executors, `slices` keeps each slice's
index, and `tasks` matches events against it. `policy` and `executors` size the cluster.
"""
