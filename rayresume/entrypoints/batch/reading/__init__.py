"""From input files to rows, and from a row to a request."""
