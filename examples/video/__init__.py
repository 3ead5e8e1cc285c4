"""Live video on ROut and RIn: producers, a dissemination host, and delivery servers."""
