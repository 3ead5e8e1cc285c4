"""Several brokers as one: etcd decides, and the brokers move the data."""
