"""The images and recordings that rows name: where they may come from, their digests, pixels and samples."""
