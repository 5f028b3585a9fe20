"""Wire formats: requests, replies, streams, refusals and errors. No I/O."""
