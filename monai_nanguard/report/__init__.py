"""Terminal tables and HTML pages, made from records alone."""
