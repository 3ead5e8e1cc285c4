"""Replicated shards: their copies on this broker, who leads each, and where they belong."""
