"""What a run guards, and the copies that undo a step or a stretch of steps."""
