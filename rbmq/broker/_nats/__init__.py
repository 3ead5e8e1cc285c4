"""Serves NATS clients. A broker that has no port for them imports none of this."""
