"""What every node shares: batching, failure reports and the implicit derivative."""
