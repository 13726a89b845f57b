"""All that speaks to fsspec or writes a file: URLs, atomic writes, create-if-absent and retries."""
