"""Lets any broker serve any reader, consumer or worker of a log."""
