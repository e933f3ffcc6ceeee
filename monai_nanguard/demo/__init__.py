"""`nanguard demo`: one small training on damaged data, with and without the guards."""
