"""Small training runs that die with finite numbers, and healthy ones that look as if they might."""
