"""The client's side of the env service and the model service."""
