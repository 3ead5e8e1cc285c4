"""An exchange feed: XDP packets over UDP, topics by symbol, and price bars on Spark."""
