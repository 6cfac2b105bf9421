"""The images that rows name: where they may come from, their digests and their pixels."""
