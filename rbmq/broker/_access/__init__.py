"""Who gets in, and what each client may do: listeners, users and limits."""
