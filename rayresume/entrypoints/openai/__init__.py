"""OpenAI's protocol, for the server and for batch rows."""
