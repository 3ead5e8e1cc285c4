"""What clients and the broker both need to understand each other: the control protocol, records,
messages, topics and errors.
"""
