"""Agreement among the ranks of a distributed job."""
