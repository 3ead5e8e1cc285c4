"""What the broker tells about itself: statistics, metrics and the health check."""
