"""What the page shows, worked out from estimates and a sample of states. A live stream and a report share it."""
