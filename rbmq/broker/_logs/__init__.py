"""All that the broker keeps on disk: logs, their consumers, and stages."""
