"""What people call: the Python interface, the command, batch files and the server."""
