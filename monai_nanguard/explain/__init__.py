"""Where a bad step came from: the batch, the trend, the replay, the cause and the patterns."""
