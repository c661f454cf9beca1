"""What a log's entries hold, and turning them into batches that count once."""
