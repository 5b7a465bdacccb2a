"""openpi's policy protocol: msgpack over a websocket."""
