"""The executor that sends each request to an engine, and waits for its reply."""
