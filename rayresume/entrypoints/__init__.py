"""What people call: the Python interface, the command and batch files."""
