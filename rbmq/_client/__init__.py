"""The blocking clients, and the session that each has with the broker. `rbmq.aio` drives them."""
