"""Real flights, matched on Spark against 100,000 alert rules: `python -m examples.alerts`."""
