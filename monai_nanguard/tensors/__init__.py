"""What is wrong with this array or nest of arrays. Every check in the package goes through here."""
