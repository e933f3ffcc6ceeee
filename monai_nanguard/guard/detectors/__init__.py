"""Each detector looks at one thing in a step, and yields typed symptoms."""
