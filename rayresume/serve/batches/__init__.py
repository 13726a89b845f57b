"""The uploaded files and the batch jobs behind OpenAI's Files and Batch endpoints."""
