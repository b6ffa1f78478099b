"""What both ends of a gRPC call share: channels, the token, errors and message conversion."""
