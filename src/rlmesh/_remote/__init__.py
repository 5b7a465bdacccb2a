"""Everything that crosses a socket: the wire format, the links, the servers and their clients."""
