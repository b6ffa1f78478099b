"""The gRPC server, and the calls that it answers."""
