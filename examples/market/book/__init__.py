"""An order book for each symbol, matched in parallel by ordered workers."""
