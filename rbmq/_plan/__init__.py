"""What `rbmq plan` is made of: unit costs, their measurement, and the model that uses them."""
